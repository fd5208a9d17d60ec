"""The default path: a transport map from the model's curvature, then steps on its noise."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import handlers
from numpyro.infer import Trace_ELBO
from tqdm import tqdm

from numpyro_yoaso.core.compat import active_handlers, full_precision
from numpyro_yoaso.core.errors import FitError
from numpyro_yoaso.core.keys import words_of
from numpyro_yoaso.core.layout import floats, full, select
from numpyro_yoaso.core.results import Trace
from numpyro_yoaso.core.staging import shapes_of
from numpyro_yoaso.density.density import trace_density
from numpyro_yoaso.density.gradients import LANES, Flat, Gradients
from numpyro_yoaso.density.joint import Joint
from numpyro_yoaso.density.runs import CONDITIONING
from numpyro_yoaso.guides import AutoMixed
from numpyro_yoaso.guides.mapping import MapFrame, Mapped, Mapper
from numpyro_yoaso.laplace.build import NoMap, on_the_host
from numpyro_yoaso.laplace.pullback import HostMap
from numpyro_yoaso.laplace.roles import MOST_HYPERPARAMETERS
from numpyro_yoaso.laplace.target import Target
from numpyro_yoaso.laplace.transport import Transport
from numpyro_yoaso.svi import natural
from numpyro_yoaso.svi.convergence import Goal, Outcome
from numpyro_yoaso.svi.loop import Loop, Progress, Update, record_of
from numpyro_yoaso.svi.mapped_stopping import converge_on_a_map
from numpyro_yoaso.svi.objective import Draws
from numpyro_yoaso.svi.parts import Parts
from numpyro_yoaso.svi.plan import MOST_VALUES_AT_ONCE, Plan
from numpyro_yoaso.svi.state import State
from numpyro_yoaso.svi.step import Step

_GLOBAL_SITE = 16  # latents


def wants_a_map(parts: Parts) -> bool:
    guide, settings = parts.guide, parts.settings
    is_self_tuned = parts.optim is None and settings.warm_up and settings.curvature
    if not (isinstance(guide, AutoMixed) and guide.max_full_rank and is_self_tuned):
        return False
    return bool(parts.reading.gaussian.packing.size)


def check_mappable(parts: Parts, counts_steps: bool) -> None:
    """Each step on a map takes all the rows, which a caller who `counts_steps` would not expect."""
    traced, reading = parts.traced, parts.reading
    description, freed = traced.description, traced.density.parameters
    keeps_to_batches = description.subsampled and (
        counts_steps
        or not traced.has_all_rows
        or description.num_values * reading.num_runs > MOST_VALUES_AT_ONCE
        or any(site.is_local for site in description.of_kind("continuous").values())
    )
    size = sum(like.size for name, like in traced.density.inputs if name in freed)
    harmless = (*CONDITIONING, handlers.seed, handlers.block)
    reasons = {
        "the loss is your own": type(parts.loss) is not Trace_ELBO,
        "the model is subsampled": keeps_to_batches,
        "the model has a network, mutable state or many parameters": size > MOST_HYPERPARAMETERS
        or {*description.names_of("param", "mutable")} - {*freed},
        "the model draws noise of its own": traced.density.is_noisy,
        "discrete latents are mean-field": reading.treatment.mean_field,
        "a handler wraps the call": not all(isinstance(h, harmless) for h in active_handlers()),
    }
    for reason in filter(reasons.get, reasons):
        raise NoMap(reason)


def _step_of(parts: Parts, is_free: np.ndarray, plan: Plan) -> Step:
    count = natural.num_draws(parts.settings.acceptance == "paired")
    draws = Draws(parts.settings.draws, count // 2, count)
    return parts.step(draws, natural.NaturalGradient(jax.device_put(is_free)), plan)


def _first_state(step: Step, size: int, rng_key: jax.Array) -> State:
    return step.start_at(full((3 * size,), 0, floats().dtype), None, rng_key)


@full_precision()
def _update(
    step: Step, flat: Flat, transport: Transport, state: State
) -> tuple[State, tuple[jax.Array, Trace]]:
    """A whole step in JAX, for `update`."""
    proposal = natural.propose(step, state)
    (latents, volume), pull = jax.vjp(transport.__call__, proposal.points)
    terms, grads = flat(latents)
    (grads,) = pull((grads, jnp.ones_like(volume)))
    return natural.conclude(step, state, proposal, -terms.sum(1) - volume, grads)


def _advance(
    step: Step,
    state: State,
    proposal: natural.Proposal,
    energies: jax.Array,
    grads: jax.Array,
    moves: jax.Array,
) -> tuple[State, natural.Proposal, jax.Array]:
    """Ends one step, and proposes the next. The host evaluates the target in between."""
    after, outcome = natural.conclude(step, state, proposal, energies, grads)
    state = select(moves, after, state)
    return state, natural.propose(step, state), record_of(*outcome)


class MapAssembly:
    """The step and the loss of one call, on the noise of a transport map."""

    def __init__(self, parts: Parts, frame: MapFrame, mapped: Mapped | None = None) -> None:
        self.parts, self.frame, self.mapped = parts, frame, mapped
        size, self.stages = frame.gaussian.packing.size, mapped.stages if mapped else ()
        summary, divergence = (mapped.summary, mapped.divergence) if mapped else ("as before", 0.0)
        self.plan = Plan.on_a_map(summary, size, divergence)
        self.step = _step_of(parts, frame.is_free, self.plan)

    @classmethod
    def start(
        cls,
        parts: Parts,
        rng_key: jax.Array,
        num_starts: int | None,
        bar: tqdm,
        counts_steps: bool = False,
        meanwhile: Callable[[], None] = lambda: None,
    ) -> tuple[MapAssembly, State]:
        """Make the map, or raise `NoMap`. `meanwhile` is called while its programs compile."""
        check_mappable(parts, counts_steps)
        assert isinstance(parts.guide, AutoMixed)
        mapper = Mapper(parts.call, parts.traced.density, parts.reading)
        size = parts.reading.gaussian.packing.size
        step = _step_of(parts, np.ones(size, floats().dtype), Plan.on_a_map("", size))
        _Stepper(parts, step, state := _first_state(step, size, rng_key))
        meanwhile()
        given = rng_key, parts.guide.init_loc_fn, parts.init_params, num_starts
        mapped = mapper(*given, bar.set_description_str, parts.deadline)
        return cls(parts, mapped.frame, mapped), state

    @classmethod
    def resume(cls, parts: Parts, frame: MapFrame, rng_key: jax.Array) -> tuple[MapAssembly, State]:
        """With a fresh state on the same map."""
        if frame.gaussian != parts.reading.gaussian:
            raise NoMap("the state's is of other latents")
        assembly = cls(parts, frame)
        return assembly, _first_state(assembly.step, frame.gaussian.packing.size, rng_key)

    def objective(self, state: State) -> Flat:
        parts, frame = self.parts, self.frame
        assert isinstance(parts.guide, AutoMixed)
        reading = parts.guide.reading_of(traced := trace_density(parts.run.but(fixed=frame.others)))
        joint = Joint(traced.density, reading.treatment).only()
        return Flat(joint, reading.turns(frame.others), frame.gaussian.packing)

    def warm_up(self, state: State) -> State:
        return state

    def adopt(self, state: State) -> State:
        return state

    def updater(self, state: State) -> Update:
        given = self.step, self.objective(state), self.frame.transport
        return functools.partial(self.parts.call, _update, *given)

    def evaluate(self, state: State) -> jax.Array:
        optim_state = self.step.optimizer.place(state.optim_state, state.average)
        return self.updater(state)(state._replace(optim_state=optim_state))[1][0]

    def loop(self, state: State, bar: tqdm) -> Loop:
        call, mapped = self.parts.call, self.mapped
        gradients = mapped.gradients if mapped else Gradients(call, self.objective(state))
        target = Target(gradients, HostMap(self.frame.transport))
        stepper = _Stepper(self.parts, self.step, state)
        return Loop(
            call,
            self.step,
            target,
            Progress(state),
            bar,
            self.parts.deadline,
            stepper,
            gradients.count,
        )

    def converge(self, loop: Loop, goal: Goal, num_starts: int | None) -> Outcome:
        sizes = np.array([*self.frame.gaussian.packing.sizes.values()])
        rng = np.random.default_rng([*words_of(loop.state.rng_key), int(loop.state.step)])
        is_global = np.repeat(sizes <= _GLOBAL_SITE, sizes)
        with on_the_host():
            return converge_on_a_map(loop, goal, loop.objective, self.frame.is_free, is_global, rng)

    def explain(self, state: State) -> FitError:
        return self.parts.explain(
            self.frame.params(state.average), state._replace(frame=self.frame)
        )


class _Stepper:
    """Takes steps as a `Loop` asks, with the model's one compiled gradient."""

    def __init__(self, parts: Parts, step: Step, state: State) -> None:
        size, dtype = len(state.anchor) // 3, state.anchor.dtype
        lanes, noise = (full((n, size), 0, dtype) for n in (LANES, step.draws.num_particles))
        # With these, a call only proposes.
        idle = natural.Proposal(state.rng_key, noise, lanes)
        self._idle = idle, full((LANES,), 0, dtype), lanes, np.False_
        examples = shapes_of((state, *self._idle))
        # A usual fit has some 30 steps.
        self._advance = parts.call.ahead(_advance, step, *examples, work=30 * lanes.size)

    def __call__(
        self, step: Step, target: Target, state: State, length: int, patience: int
    ) -> tuple[State, int, np.ndarray]:
        records = []
        state, proposal, _ = self._advance(state, *self._idle)
        with on_the_host():
            for _ in range(length):
                if int(state.acceptance.rejections_in_a_row) >= patience:
                    break
                point = target(np.asarray(proposal.points))
                energies = point.energy.astype(point.grad.dtype)
                state, proposal, record = self._advance(
                    state, proposal, energies, point.grad, np.True_
                )
                records.append(np.asarray(record))
        return state, len(records), np.reshape(records, (-1, 6))
