"""The default path: a transport map from the model's curvature, then steps on its noise."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import handlers
from numpyro.infer import Trace_ELBO, init_to_uniform
from threadpoolctl import threadpool_limits
from tqdm import tqdm

from numpyro_yoaso.assembly import Parts
from numpyro_yoaso.core.compat import active_handlers
from numpyro_yoaso.core.density import Dynamics, Probe
from numpyro_yoaso.core.keys import words_of
from numpyro_yoaso.core.objective import Draws
from numpyro_yoaso.core.staging import Compiler, Staged, shapes_of, stage
from numpyro_yoaso.core.state import State
from numpyro_yoaso.core.transport import Transport
from numpyro_yoaso.fitting.loop import Loop, Progress, record_of
from numpyro_yoaso.fitting.nested import Modes, WhitenedTest, find_modes, tame
from numpyro_yoaso.fitting.plan import Plan
from numpyro_yoaso.fitting.search import Goal, Outcome
from numpyro_yoaso.guides import AutoMixed
from numpyro_yoaso.guides.gaussian import Affine, Gaussian, numbered, split
from numpyro_yoaso.guides.reading import Reading
from numpyro_yoaso.guides.transported import Transported
from numpyro_yoaso.model.priors import prior_start
from numpyro_yoaso.model.runs import CONDITIONING
from numpyro_yoaso.model.structure import Structure, find_structure
from numpyro_yoaso.optim import natural
from numpyro_yoaso.optim.conditional import Conditionals, mirrored_noise
from numpyro_yoaso.optim.laplace import NotNested, build_transport
from numpyro_yoaso.optim.pattern import unit_vectors
from numpyro_yoaso.optim.precision import Form
from numpyro_yoaso.optim.step import Step

_GLOBAL_SITE = 16  # latents


def obstacle(parts: Parts) -> str | None:
    """Why this fit can have no transport map. Empty if it was not meant to have one."""
    guide, settings = parts.guide, parts.settings
    is_default_loss = parts.loss is None or type(parts.loss) is Trace_ELBO
    is_self_tuned = parts.optim is None and settings.warm_up and settings.curvature
    if not (isinstance(guide, AutoMixed) and guide.max_full_rank and is_self_tuned):
        return ""
    assert guide.reading
    gaussian, description = guide.reading.gaussian, guide.reading.description
    harmless = (*CONDITIONING, handlers.seed, handlers.block)
    # A mixture's starts split its components, which needs the plain Gaussian.
    if not gaussian.size or (description.component_counts and not gaussian.apart):
        return ""
    reasons = {
        "the loss is your own": not is_default_loss,
        "the model is subsampled": description.subsampled,
        "the model has parameters": description.names_of("param") + description.names_of("mutable"),
        "discrete latents are mean-field": not guide.reading.is_exact,
        "derivatives are forward-mode": parts.forward_mode,
        "a handler wraps the call": not all(isinstance(h, harmless) for h in active_handlers()),
    }
    return next((reason for reason, applies in reasons.items() if applies), None)


@dataclasses.dataclass(frozen=True)
class TransportSetup:
    """What `update` and `get_params` need of a fit with a transport map."""

    gaussian: Gaussian
    plan: Plan
    is_free: np.ndarray

    @classmethod
    def of(cls, gaussian: Gaussian, plan: Plan, transport: Transport) -> "TransportSetup":
        is_free = np.ones(gaussian.size, transport.axes.dtype)
        is_free[np.asarray(transport.order, int)[: len(transport.axes)]] = 0
        return cls(gaussian, plan, is_free)

    def params(self, call: Compiler, state: State) -> dict[str, Any]:
        def gaussian_params(reference: Affine, x: jax.Array) -> tuple:
            shift, log_stretch, skews = jnp.split(x, 3)
            return self.gaussian.params_of(reference.after(shift, jnp.exp(log_stretch))), skews

        if np.ndim(state.average) > 1:
            return jax.vmap(functools.partial(self.params, call))(state)
        inputs = state.transport.reference, state.average
        own, skews = call(
            Staged.__call__, stage(gaussian_params, *shapes_of(inputs)), *inputs, work=0
        )
        return own | state.transport._replace(skews=skews).params(self.gaussian.prefix)

    def assemble(self, parts: Parts) -> "TransportAssembly":
        return TransportAssembly(parts, self, parts.guide.read(parts.args, parts.kwargs))  # type: ignore[attr-defined]


class TransportAssembly:
    """The step and the loss of one call, on the noise of a transport map."""

    def __init__(self, parts: Parts, setup: TransportSetup, reading: Reading) -> None:
        self.parts, self.setup, self.plan, self.reading = parts, setup, setup.plan, reading
        count = natural.num_draws(parts.settings.acceptance == "paired")
        draws = Draws(parts.settings.draws, count // 2, count)
        self.step = parts.step(draws, natural.NaturalGradient(setup.is_free), self.plan)
        self.evaluations = 0
        self.verdict: Callable[[Outcome], Outcome] = lambda outcome: outcome

    def first_state(self, transported: Transported, rng_key: jax.Array) -> State:
        x = np.zeros(3 * self.reading.gaussian.size, transported.reference.loc.dtype)
        state = self.parts.call(Step.start_at, self.step, x, None, rng_key, work=0)
        return state._replace(transport=transported)

    def objective(self, state: State) -> Dynamics:
        reading, transport = self.reading, state.transport.transport
        size = reading.gaussian.size
        return Dynamics.of(self.parts.call, reading.log_density_terms, transport, size)

    def warm_up(self, state: State) -> State:
        return state

    def adopt(self, state: State) -> State:
        return state

    def update(self, objective: Dynamics, state: State) -> tuple:
        return natural.take_step(self.step, objective, state)

    def evaluate(self, state: State) -> jax.Array:
        optim_state = self.step.optimizer.place(state.optim_state, state.average)
        return self.update(self.objective(state), state._replace(optim_state=optim_state))[1][0]

    def _chunk(self, _: Step, dynamics: Dynamics, state: State, length: int, patience: int) -> Any:
        records = []
        while len(records) < length and int(state.acceptance.rejections_in_a_row) < patience:
            state, outcome = self.update(dynamics, state)
            records.append(record_of(*jax.device_get(outcome), np))
        return state, len(records), np.reshape(records, (-1, 6))

    def loop(self, state: State, bar: tqdm) -> Loop:
        bar.set_description_str("compiling")
        given = self.parts.call, self.step, self.objective(state), Progress(state), bar
        return Loop(*given, self._chunk, self.evaluations)

    def converge(self, loop: Loop, goal: Goal, num_starts: int) -> Outcome:
        shapes = self.reading.gaussian.shapes.values()
        sizes = np.array([*map(math.prod, shapes)])
        rng = np.random.default_rng([*words_of(loop.state.rng_key), int(loop.state.step)])
        test = WhitenedTest(loop, loop.objective, np.repeat(sizes <= _GLOBAL_SITE, sizes), rng)
        return self.verdict(test.converge(goal))

    def explain(self, state: State) -> Exception:
        return self.parts.explain(self.setup.params(self.parts.call, state), state)


def resume(parts: Parts, state: State) -> tuple[TransportAssembly, State] | None:
    """With a fresh state on the same map. None unless `state` is of a kernel like this one."""
    if obstacle(parts) is not None:
        return None
    reading = parts.guide.reading  # type: ignore[attr-defined]
    if len(state.transport.transport.order) != reading.gaussian.size:
        return None
    plan = Plan.with_transport("as in the state", reading.gaussian.size, reading.values_per_draw)
    assembly = TransportAssembly(
        parts, TransportSetup.of(reading.gaussian, plan, state.transport.transport), reading
    )
    return assembly, assembly.first_state(state.transport, state.rng_key)


def start(
    parts: Parts,
    rng_key: jax.Array,
    init_params: dict | None,
    num_starts: int | None,
    bar: tqdm,
) -> tuple[TransportAssembly, State] | str:
    """Warm up. If that fails, the reason."""
    guide: AutoMixed = parts.guide  # type: ignore[assignment]
    reading, rng = guide.reading, np.random.default_rng(words_of(rng_key))
    assert reading
    gaussian, announce = reading.gaussian, bar.set_description_str
    plan = Plan.with_transport("", gaussian.size, reading.values_per_draw)
    try:
        probe = Probe(parts.call, reading.log_density_terms, gaussian.size)
    except (TypeError, ValueError, NotImplementedError):
        return "the model has no second derivative"
    parts.check_integers(probe.program)
    announce("compiling")
    found = find_structure(gaussian.sites, reading.terms_of)
    starts = _Starts(parts, reading, rng_key, init_params, rng)
    count = num_starts or (1 if init_params else plan.num_starts)
    site = np.repeat(range(len(gaussian.shapes)), [*map(math.prod, gaussian.shapes.values())])
    # The matrices are small, and BLAS threads that wait for more would starve XLA's.
    with np.errstate(all="ignore"), threadpool_limits(1, "blas"):
        # Away from any symmetry, where entries of the Hessian would vanish by chance.
        if (point := tame(probe, starts(0) + rng.normal(0, 0.1, gaussian.size))) is None:
            return "the density is not finite at the start"
        for structure in found, found._replace(hyperparameters=()):
            announce("finding the sparsity")
            inner = _conditionals(probe, gaussian, structure)
            form = Form.find(functools.partial(inner.product_at, point[None]), site[inner.rest])
            if form is None:
                return "a large site is densely correlated"
            inner.form = form
            with contextlib.suppress(NotNested):
                modes = find_modes(inner, starts, count, not num_starts and count > 1, announce)
                break
        if modes is None:
            return "no start led to a mode"
        announce("tracing the hyperparameters")
        transport, sweeps = build_transport(inner, modes.best)
        reference = _reference(inner, modes, sweeps, gaussian)
    if reference is None or not all(np.isfinite(array).all() for array in transport):
        return "the curvature is not finite"
    transported = Transported(reference, transport, None)
    transported = jax.device_put(jax.tree.map(lambda a: np.asarray(a, probe.dtype), transported))
    plan = dataclasses.replace(plan, guide=_summary(reading, structure, inner.form))
    assembly = TransportAssembly(
        parts, TransportSetup.of(gaussian, plan, transported.transport), reading
    )
    assembly.evaluations = probe.evaluations
    disputed = [name for name, v in split(modes.disputed, gaussian.shapes).items() if v.any()]
    assembly.verdict = lambda outcome: outcome._replace(rivals=tuple(disputed))
    return assembly, assembly.first_state(transported, rng_key)


def _conditionals(probe: Probe, gaussian: Gaussian, structure: Structure) -> Conditionals:
    entries = numbered(gaussian.shapes)
    hyper = np.concatenate([[], *(entries[n].ravel() for n in structure.hyperparameters)])
    rest = np.setdiff1d(np.arange(gaussian.size), hyper)
    previous = np.full(gaussian.size, -1)
    for name, axis in structure.walks.items():
        walk = np.moveaxis(entries[name], axis, 0)
        previous[walk[1:]] = np.searchsorted(rest, walk[:-1])
    return Conditionals(probe, hyper.astype(int), rest, previous[rest])


@dataclasses.dataclass
class _Starts:
    """Start 0 is the user's, or the middle of the priors. Later ones are as NumPyro's, or draws."""

    parts: Parts
    reading: Reading
    rng_key: jax.Array
    init_params: dict | None
    rng: np.random.Generator

    @functools.cached_property
    def _from_prior(self) -> Staged:
        gaussian, run = self.reading.gaussian, self.reading.run
        return stage(
            lambda noise: gaussian.flatten(prior_start(run, split(noise, gaussian.shapes))),
            jax.ShapeDtypeStruct((gaussian.size,), jnp.result_type(float)),
        )

    def __call__(self, number: int) -> np.ndarray:
        gaussian, strategy = self.reading.gaussian, self.parts.guide.init_loc_fn  # type: ignore[attr-defined]
        if number % 3 == 2:
            return self.rng.uniform(-2, 2, gaussian.size)
        if number == 0 and strategy is not init_to_uniform:
            trace = self.reading.run.find_start(strategy, self.rng_key)
            point = np.array(gaussian.flatten(gaussian.start_from(trace)), float)
        else:
            noise = self.rng.normal(0, 1 if number else 0.01, gaussian.size)
            noise = noise.astype(self._from_prior.shapes.dtype)
            point = np.array(
                self.parts.call(Staged.__call__, self._from_prior, noise, work=0), float
            )
        for name, entries in numbered(gaussian.loc_shapes).items():
            if number == 0 and name in (self.init_params or {}):
                point[entries] = self.init_params[name]  # type: ignore[index]
        return point


def _reference(
    inner: Conditionals, modes: Modes, sweeps: np.ndarray, gaussian: Gaussian
) -> Affine | None:
    """A Gaussian with about the latents' moments. None if they run away."""
    at = modes.best.at
    count = sum(map(math.prod, gaussian.joint.values()))
    units = unit_vectors(np.arange(count), gaussian.size)
    given = inner.join(0.0, at.precision.solve(inner.pull(units)))[:, :count]
    covariance = given + sweeps[:, :count].T @ sweeps[:, :count]
    draws = inner.join(0.0, at.precision.colour(mirrored_noise(64, len(inner.rest))))
    variances = draws.var(0) + np.sum(sweeps**2, 0)
    if not (variances < 1e30).all():
        return None
    tril = np.linalg.cholesky(covariance + 1e-9 * np.diag(covariance.diagonal() + 1e-30))
    return Affine(inner.join(at.hyper, at.mean[None])[0], tril, np.sqrt(variances[count:]))


def _summary(reading: Reading, structure: Structure, form: Form) -> str:
    names = [*reading.gaussian.shapes]
    size, entries = len(form.elimination.order), len(form.elimination.later)
    parts = [f"skewed in {', '.join(structure.hyperparameters)}"] * bool(structure.hyperparameters)
    parts += [f"Gaussian in {size:,} latents, with {entries:,} correlations"] * bool(size)
    if form.cut:
        cut = ", ".join(names[site] for site in form.cut)
        parts.append(f"some among {cut} are left out, as they cost too much")
    return "; ".join([*parts, *(group.summary for group in reading.groups)])
