"""The default path: a transport map from the model's curvature, then steps on its noise."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import handlers
from numpyro.infer import Trace_ELBO
from tqdm import tqdm

from numpyro_yoaso.core.compat import active_handlers
from numpyro_yoaso.core.keys import words_of
from numpyro_yoaso.core.staging import Compiler, Staged, shapes_of, stage
from numpyro_yoaso.density.description import takes_all_rows
from numpyro_yoaso.density.runs import CONDITIONING
from numpyro_yoaso.guides import AutoMixed
from numpyro_yoaso.guides.gaussian import Affine, Gaussian
from numpyro_yoaso.guides.reading import Reading
from numpyro_yoaso.guides.transported import Transported
from numpyro_yoaso.laplace.build import NoTransport, WarmUp
from numpyro_yoaso.laplace.probe import Dynamics
from numpyro_yoaso.laplace.transport import Transport
from numpyro_yoaso.svi import natural
from numpyro_yoaso.svi.convergence import Goal, Outcome
from numpyro_yoaso.svi.loop import Loop, Progress, record_of
from numpyro_yoaso.svi.objective import Draws
from numpyro_yoaso.svi.parts import Parts
from numpyro_yoaso.svi.plan import MOST_VALUES_AT_ONCE, TALL_MIXTURE, Plan
from numpyro_yoaso.svi.state import State
from numpyro_yoaso.svi.step import Step
from numpyro_yoaso.svi.whitened import WhitenedTest

_GLOBAL_SITE = 16  # latents


def obstacle(parts: Parts, counts_steps: bool) -> str | None:
    """Why this fit can have no transport map. Empty if it was not meant to have one.

    Each step on a map takes many draws on all the rows, which a caller who `counts_steps` of a
    mixture or of minibatches would not expect.
    """
    guide, settings = parts.guide, parts.settings
    is_default_loss = parts.loss is None or type(parts.loss) is Trace_ELBO
    is_self_tuned = parts.optim is None and settings.warm_up and settings.curvature
    if not (isinstance(guide, AutoMixed) and guide.max_full_rank and is_self_tuned):
        return ""
    assert guide.reading
    gaussian, description = guide.reading.gaussian, guide.reading.description
    harmless = (*CONDITIONING, handlers.seed, handlers.block)
    values, subsampled = guide.reading.values_on_all_rows, description.subsampled
    # With few rows, a mixture's peaks say little about where its mass is.
    if not gaussian.size or (guide.reading.is_mixture and (counts_steps or values < TALL_MIXTURE)):
        return ""
    keeps_to_batches = subsampled and (
        counts_steps
        or values > MOST_VALUES_AT_ONCE
        or any(site.is_local for site in gaussian.sites.values())
        or not takes_all_rows(guide.reading.run, subsampled)
    )
    reasons = {
        "the loss is your own": not is_default_loss,
        "the model is subsampled": keeps_to_batches,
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
        return TransportAssembly(parts, self, parts.guide.read(parts.args, parts.kwargs))


class TransportAssembly:
    """The step and the loss of one call, on the noise of a transport map."""

    def __init__(self, parts: Parts, setup: TransportSetup, reading: Reading) -> None:
        self.parts, self.setup, self.plan, self.reading = parts, setup, setup.plan, reading
        count = natural.num_draws(parts.settings.acceptance == "paired")
        draws = Draws(parts.settings.draws, count // 2, count)
        self.step = parts.step(draws, natural.NaturalGradient(setup.is_free), self.plan)
        self.evaluations = 0
        self.rivals: tuple[str, ...] = ()

    def first_state(self, transported: Transported, rng_key: jax.Array) -> State:
        x = np.zeros(3 * self.reading.gaussian.size, transported.reference.loc.dtype)
        state = self.parts.call(Step.start_at, self.step, x, None, rng_key, work=0)
        return state._replace(transport=transported)

    def objective(self, state: State) -> Dynamics:
        reading = dataclasses.replace(self.reading, turns=state.transport.turns)
        transport = state.transport.transport
        size = reading.gaussian.size
        return Dynamics.of(self.parts.call, reading.log_density_terms, transport, size)

    def warm_up(self, state: State) -> State:
        return state

    def adopt(self, state: State) -> State:
        return state

    def update(self, objective: Any, state: State) -> tuple:
        return natural.take_step(self.step, objective, state)

    def evaluate(self, state: State) -> jax.Array:
        optim_state = self.step.optimizer.place(state.optim_state, state.average)
        return self.update(self.objective(state), state._replace(optim_state=optim_state))[1][0]

    def _chunk(self, _: Step, dynamics: Dynamics, state: State, length: int, patience: int) -> Any:
        records: list = []
        while len(records) < length and int(state.acceptance.rejections_in_a_row) < patience:
            state, outcome = self.update(dynamics, state)
            records.append(record_of(*jax.device_get(outcome), xp=np))
        return state, len(records), np.reshape(records, (-1, 6))

    def loop(self, state: State, bar: tqdm) -> Loop:
        bar.set_description_str("compiling")
        given = self.parts.call, self.step, self.objective(state), Progress(state), bar
        return Loop(*given, self._chunk, self.evaluations)

    def converge(self, loop: Loop, goal: Goal, num_starts: int) -> Outcome:
        shapes = self.reading.gaussian.shapes.values()
        sizes = np.array([*map(math.prod, shapes)])
        rng = np.random.default_rng([*words_of(loop.state.rng_key), int(loop.state.step)])
        test = WhitenedTest(
            loop, loop.objective, self.setup.is_free, np.repeat(sizes <= _GLOBAL_SITE, sizes), rng
        )
        return test.converge(goal, self.plan.may_stop_at_once)._replace(rivals=self.rivals)

    def explain(self, state: State) -> Exception:
        return self.parts.explain(self.setup.params(self.parts.call, state), state)


def _plan(reading: Reading, guide: str) -> Plan:
    sizes = reading.gaussian.size, reading.values_on_all_rows
    return Plan.with_transport(guide, *sizes, reading.is_mixture)


def resume(parts: Parts, state: State) -> tuple[TransportAssembly, State] | None:
    """With a fresh state on the same map. None unless `state` is of a kernel like this one."""
    if obstacle(parts, counts_steps=False) is not None:
        return None
    reading = parts.reading
    if len(state.transport.transport.order) != reading.gaussian.size:
        return None
    plan = _plan(reading, "as in the state")
    assembly = TransportAssembly(
        parts, TransportSetup.of(reading.gaussian, plan, state.transport.transport), reading
    )
    return assembly, assembly.first_state(state.transport, state.rng_key)


def start(
    parts: Parts, rng_key: jax.Array, init_params: dict | None, num_starts: int | None, bar: tqdm
) -> tuple[TransportAssembly, State] | str:
    """Warm up. If that fails, the reason."""
    reading = parts.reading
    plan = _plan(reading, "")
    count = num_starts or (1 if init_params else plan.num_starts)
    warm_up = WarmUp(parts, rng_key, init_params, count, not num_starts, bar.set_description_str)
    try:
        found = warm_up(reading)
    except NoTransport as error:
        return str(error)
    plan, transported = dataclasses.replace(plan, guide=found.summary), found.transported
    setup = TransportSetup.of(reading.gaussian, plan, transported.transport)
    assembly = TransportAssembly(parts, setup, reading)
    assembly.evaluations, assembly.rivals = warm_up.evaluations, found.rivals
    return assembly, assembly.first_state(transported, rng_key)
