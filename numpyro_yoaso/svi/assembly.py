"""The path for any guide, optimizer and loss: steps on the guide's own parameters."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import numpy as np
from numpyro.distributions.transforms import Transform
from numpyro.infer import Trace_ELBO
from numpyro.infer.svi import SVIState
from numpyro.infer.util import transform_fn
from tqdm import tqdm

from numpyro_yoaso.core.errors import FitError
from numpyro_yoaso.core.keys import words_of
from numpyro_yoaso.core.layout import Layout, Params
from numpyro_yoaso.core.results import Rivals
from numpyro_yoaso.core.staging import Staged
from numpyro_yoaso.density.arguments import check_integers
from numpyro_yoaso.density.sites import observe_numbers
from numpyro_yoaso.svi.convergence import Goal, Outcome, fit_with_optimizer
from numpyro_yoaso.svi.estimate import FixedDraws
from numpyro_yoaso.svi.geometry import Geometry
from numpyro_yoaso.svi.given import GivenOptimizer
from numpyro_yoaso.svi.loop import Loop, NoProgress, Progress, Update
from numpyro_yoaso.svi.loss import Loss, is_plain_mean
from numpyro_yoaso.svi.objective import Draws
from numpyro_yoaso.svi.parts import Parts
from numpyro_yoaso.svi.plan import Plan
from numpyro_yoaso.svi.preconditioner import Preconditioner
from numpyro_yoaso.svi.qmc_elbo import QMC_ELBO
from numpyro_yoaso.svi.self_tuned import fit_self_tuned
from numpyro_yoaso.svi.settings import Settings
from numpyro_yoaso.svi.starts import Climber
from numpyro_yoaso.svi.state import State
from numpyro_yoaso.svi.step import Step
from numpyro_yoaso.svi.stopping import Estimator
from numpyro_yoaso.svi.sweep import Sweep
from numpyro_yoaso.svi.tuner import Tuner
from numpyro_yoaso.svi.warm_up import warm_up


class ParamFrame(NamedTuple):
    """What takes flat unconstrained parameters to their supports."""

    layout: Layout
    transforms: dict[str, Transform]
    rivals: Rivals = Rivals()

    def constrain(self, params: Params) -> Params:
        return transform_fn(self.transforms, params)

    def params(self, x: jax.Array) -> Params:
        return self.constrain(self.layout.unflatten(x))


@dataclasses.dataclass(frozen=True)
class Setup:
    """What `init` learns of a model and its guide, and `update` goes on with."""

    geometry: Geometry
    frame: ParamFrame
    plan: Plan
    chunk_size: int


class Assembly:
    """The step and the loss of one call, on any guide."""

    stages = ()

    def __init__(self, parts: Parts, setup: Setup) -> None:
        self.parts, self.setup, self.plan, self.frame = parts, setup, setup.plan, setup.frame
        settings, loss, optim = parts.settings, parts.loss, parts.optim
        overrides = isinstance(loss, QMC_ELBO) and "draws" not in settings.given
        sequence = loss.sequence if overrides else settings.draws
        # Threefry is slow, and is kept only where the steps can be those of NumPyro's `SVI`.
        is_stock = optim is not None and settings.acceptance != "paired" and not settings.shrinkage
        if sequence == "iid" and is_stock:
            sequence = "svi"
        particles = getattr(loss, "num_particles", 1)
        self.preconditioner = Preconditioner(setup.geometry)
        self.step = parts.step(
            Draws(sequence, particles if is_plain_mean(loss) else 1, particles),
            Tuner(self.preconditioner, settings.curvature, self.plan.decay_steps)
            if optim is None
            else GivenOptimizer.of(optim, setup.geometry.layout),
            self.plan,
        )
        self.loss = Loss(
            observe_numbers(parts.model),
            parts.guide,
            loss,
            parts.args,
            parts.kwargs,
            setup.frame.constrain,
            setup.geometry.layout,
            1 if getattr(loss, "vectorize_particles", True) is False else setup.chunk_size,
            parts.forward_mode,
            path_derivative=optim is None and type(loss) in (Trace_ELBO, QMC_ELBO),
        )
        self.warm_up_method = self.plan.warm_up if optim is None and settings.warm_up else None

    def objective(self, state: State) -> Staged:
        draws = self.step.draws
        are_independent = draws.count > 1 and draws.sequence in ("iid", "svi")
        needs_variance = are_independent and self.parts.settings.shrinkage == "published"
        return self.loss.stage_step(draws, needs_variance, state)

    def _fixed_draws(self, state: State, sweep: Sweep) -> FixedDraws:
        return FixedDraws(self.loss.stage_draw(sweep, state), self.preconditioner, sweep)

    def warm_up(self, state: State) -> State:
        """Move a state that has taken no step to a better start."""
        is_traced = isinstance(state.step, jax.core.Tracer)
        if not self.warm_up_method or (not is_traced and int(state.step)):
            return state
        # `update` may be given a batch of any size, so the plates draw their own rows.
        sweep = self.plan.sweep if self.plan.sweep.is_whole else Sweep()
        method, fixed = self.warm_up_method, self._fixed_draws(state, sweep)
        move = functools.partial(warm_up, self.parts.call, method, fixed, self.step.optimizer)
        return jax.lax.cond(state.step == 0, move, lambda s: s, state) if is_traced else move(state)

    def adopt(self, state: State | SVIState) -> State:
        """A state from NumPyro's `SVI`, taken up where it ended."""
        is_stock = type(state) is SVIState and self.parts.optim is not None
        return self.parts.call(Step.init, self.step, *state) if is_stock else state

    def loop(self, state: State, bar: tqdm) -> Loop:
        objective = self.objective(state)
        check_integers(self.parts.model, self.parts.args, self.parts.kwargs, objective.constants)
        return Loop(
            self.parts.call, self.step, objective, Progress(state), bar, self.parts.deadline
        )

    def updater(self, state: State) -> Update:
        return functools.partial(self.parts.call, Step.__call__, self.step, self.objective(state))

    def evaluate(self, state: State) -> jax.Array:
        return self.parts.call(Step.loss, self.step, self.objective(state), state)

    def params(self, x: jax.Array | np.ndarray) -> Params:
        return self.parts.call(ParamFrame.params, self.frame, x)

    def converge(self, loop: Loop, goal: Goal, num_starts: int | None) -> Outcome:
        state = loop.state
        rng = np.random.default_rng(words_of(state.rng_key))
        estimator = Estimator(loop, self._fixed_draws(state, self.plan.sweep), rng)
        if int(state.step) == 0:
            climber = Climber(
                estimator, goal, self.parts, self.params, self.warm_up_method, self._frozen
            )
            rivals = climber.choose_start(num_starts or self.plan.num_starts, adapts=not num_starts)
            self.frame = self.frame._replace(rivals=Rivals(rivals))
        if self.parts.optim is None:
            return fit_self_tuned(estimator, goal, self.plan.warm_up == "L-BFGS")
        return fit_with_optimizer(estimator, functools.partial(self._reference, loop), goal)

    @functools.cached_property
    def _frozen(self) -> np.ndarray:
        """The entries that the user's optimizer never moves."""
        return np.asarray(self.step.optimizer.frozen(self.parts.call, self.setup.geometry.layout))

    def _reference(self, loop: Loop, state: State, goal: Goal) -> tuple[jax.Array, Outcome]:
        """A self-tuned fit of the same loss, from `state`."""
        parts = self.parts.but(optim=None, settings=Settings(draws="sobol", acceptance="paired"))
        own = Assembly(parts, self.setup)
        own.loss = dataclasses.replace(own.loss, frozen=self._frozen)
        fresh = parts.call(
            Step.start_at, own.step, state.average, state.mutable_state, state.rng_key
        )
        inner = own.loop(fresh, tqdm(disable=True))
        loop.announce("reference fit")
        try:
            outcome = own.converge(inner, goal, 1)
        except NoProgress:
            outcome = Outcome(False, "", None)
        loop.evaluations += inner.evaluations
        return inner.state.average, outcome

    def explain(self, state: State) -> FitError:
        return self.parts.explain(self.params(state.anchor), state._replace(frame=self.frame))
