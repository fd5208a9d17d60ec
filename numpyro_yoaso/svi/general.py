"""The path for any guide, optimizer and loss: steps on the guide's own parameters."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import numpyro
from numpyro.infer import Trace_ELBO
from numpyro.infer.svi import SVIState
from tqdm import tqdm

from numpyro_yoaso.core.keys import words_of
from numpyro_yoaso.core.layout import Layout
from numpyro_yoaso.core.staging import Compiler, Staged, stage
from numpyro_yoaso.density.description import describe
from numpyro_yoaso.density.priors import prior_start
from numpyro_yoaso.density.sites import observe_numbers
from numpyro_yoaso.guides.components import Components, Marginal, disputed_sites
from numpyro_yoaso.svi import convergence as search
from numpyro_yoaso.svi.convergence import Goal, Outcome
from numpyro_yoaso.svi.estimate import FixedDraws
from numpyro_yoaso.svi.geometry import Geometry
from numpyro_yoaso.svi.given import GivenOptimizer
from numpyro_yoaso.svi.loop import Loop, NoProgress, Progress
from numpyro_yoaso.svi.loss import Loss, is_plain_mean
from numpyro_yoaso.svi.objective import Draws
from numpyro_yoaso.svi.parts import Parts
from numpyro_yoaso.svi.plan import Plan
from numpyro_yoaso.svi.preconditioner import Preconditioner
from numpyro_yoaso.svi.qmc_elbo import QMC_ELBO
from numpyro_yoaso.svi.settings import Settings
from numpyro_yoaso.svi.starts import choose_start
from numpyro_yoaso.svi.state import State
from numpyro_yoaso.svi.step import Step
from numpyro_yoaso.svi.stopping import Estimator
from numpyro_yoaso.svi.sweep import Sweep
from numpyro_yoaso.svi.tuner import Tuner
from numpyro_yoaso.svi.warm_up import warm_up


@dataclasses.dataclass(frozen=True)
class Setup:
    """What `init` learns of a model and its guide, and `update` goes on with.

    Attributes:
        constrain: Takes the unconstrained parameters to their supports.
        fixed: Parameters that no step moves.
    """

    geometry: Geometry
    constrain: functools.partial
    fixed: dict[str, Any]
    plan: Plan
    chunk_size: int

    def params(self, call: Compiler, state: State) -> dict[str, Any]:
        transforms = self.constrain.args[0]
        return call(_constrain, self.geometry.layout, transforms, state.average) | self.fixed

    def assemble(self, parts: Parts) -> "Assembly":
        return Assembly(parts, self)


def _constrain(layout: Layout, transforms: dict, x: jax.Array) -> dict[str, Any]:
    return numpyro.infer.util.transform_fn(transforms, layout.unflatten(x))


class Assembly:
    """The step and the loss of one call, on any guide."""

    components: Components | None = None
    marginals: Sequence[Marginal] = ()

    def __init__(self, parts: Parts, setup: Setup) -> None:
        self.parts, self.setup, self.plan = parts, setup, setup.plan
        settings, loss, optim = parts.settings, parts.loss, parts.optim
        overrides = isinstance(loss, QMC_ELBO) and "draws" not in settings.given
        sequence = loss.sequence if overrides else settings.draws
        if sequence == "iid" and optim is not None and settings.acceptance != "paired":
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
            lambda params: setup.constrain(params) | setup.fixed,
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

    def adopt(self, state: Any) -> Any:
        """A state from NumPyro's `SVI`, taken up where it ended."""
        is_stock = type(state) is SVIState and self.parts.optim is not None
        return self.parts.call(Step.init, self.step, *state) if is_stock else state

    def loop(self, state: State, bar: tqdm) -> Loop:
        objective = self.objective(state)
        self.parts.check_integers(objective)
        return Loop(self.parts.call, self.step, objective, Progress(state), bar)

    def update(self, objective: Any, state: State) -> tuple:
        return self.parts.call(Step.__call__, self.step, objective, state)

    def evaluate(self, state: State) -> jax.Array:
        return self.parts.call(Step.loss, self.step, self.objective(state), state)

    def converge(self, loop: Loop, goal: Goal, num_starts: int) -> Outcome:
        state = loop.state
        rng = np.random.default_rng(words_of(state.rng_key))
        estimator = Estimator(loop, self._fixed_draws(state, self.plan.sweep), rng)
        others = []
        if int(state.step) == 0:
            start = functools.partial(self._start, np.asarray(state.average), rng)
            method = self.warm_up_method
            others = choose_start(
                estimator, start, num_starts, method, goal.max_steps, goal.patience
            )
        if self.parts.optim is None:
            outcome = search.fit_self_tuned(estimator, goal, self.plan.warm_up == "L-BFGS")
        else:
            reference = functools.partial(self._reference, loop)
            outcome = search.fit_with_optimizer(estimator, reference, goal)
        states = [loop.state, *(loop.state._replace(average=jax.device_put(x)) for x in others)]
        best, *rest = (self.setup.params(self.parts.call, state) for state in states)
        return outcome._replace(rivals=disputed_sites(self.marginals, best, rest, self.components))

    @functools.cached_property
    def _frozen(self) -> np.ndarray:
        """The entries that the user's optimizer never moves."""
        return np.asarray(self.step.optimizer.frozen(self.parts.call, self.setup.geometry.layout))

    def _reference(self, loop: Loop, state: State, goal: Goal) -> tuple[Any, Outcome]:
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

    def _start(self, x: np.ndarray, rng: np.random.Generator, number: int, best: State) -> Any:
        """Start 0 is `x`. Others redraw an autoguide's locations and move other free entries.

        Start 1 is near 0, where an exp is far from overflow, and every other one after it comes
        from the priors. For a mixture, most later starts split components of the `best` so far.
        """
        if number == 0:
            return x
        geometry, moved = self.setup.geometry, None
        if number > 2 and number % 4 and self.components:
            moved = self.components.split(x, self.setup.params(self.parts.call, best), rng)
        if moved is None:
            redrawn, free = map(geometry.layout.entries, (geometry.locations, geometry.free))
            noise = (rng.uniform(-2, 2, x.shape) * (0.01 if number == 1 else 1)).astype(x.dtype)
            moved = np.where(redrawn, noise, x + free * noise)
            if number % 8 in (2, 4) and self.marginals:
                self._from_priors(moved, rng)
        return np.where(self._frozen, x, moved)

    def _from_priors(self, x: np.ndarray, rng: np.random.Generator) -> None:
        run = self.parts.run
        sites = describe(run).of_kind("continuous")
        noise = {name: rng.normal(size=s.free_shape).astype(x.dtype) for name, s in sites.items()}
        program = stage(functools.partial(prior_start, run), noise)
        values = self.parts.call(Staged.__call__, program, noise, work=0)
        for site in self.marginals:
            if site.name in values and values[site.name].shape == site.entries.shape:
                x[site.places(self.setup.geometry.layout)] = np.nan_to_num(values[site.name])

    def explain(self, state: State) -> Exception:
        params = self.setup.params(self.parts.call, state._replace(average=state.anchor))
        return self.parts.explain(params, state)
