"""NumPyro's `SVI` contract and `fit`, and the three kernels: presets of one step."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import jax
import numpy as np
from numpyro.infer import ELBO, SVI, Trace_ELBO
from numpyro.infer.svi import SVIState
from numpyro.optim import SGD, Minimize
from tqdm import tqdm

from numpyro_yoaso.core import options
from numpyro_yoaso.core.compat import is_transforming
from numpyro_yoaso.core.errors import Interrupted, OutOfTime, warn_about
from numpyro_yoaso.core.layout import Args, Kwargs, Layout, Params, Shape
from numpyro_yoaso.core.results import Result, Trace
from numpyro_yoaso.core.staging import Compiler
from numpyro_yoaso.density.arguments import adapt_arguments, array_shapes, model_call
from numpyro_yoaso.density.slips import check_model
from numpyro_yoaso.guides import AutoMixed
from numpyro_yoaso.guides.mapping import MapFrame
from numpyro_yoaso.laplace.build import NoMap
from numpyro_yoaso.svi.assembly import Assembly, ParamFrame, Setup
from numpyro_yoaso.svi.convergence import INTERRUPTED, OUT_OF_TIME, UNTESTED, Goal, Outcome
from numpyro_yoaso.svi.initialize import initialize
from numpyro_yoaso.svi.loop import ENDLESS, Loop, NoProgress, scan_steps
from numpyro_yoaso.svi.mapped import MapAssembly, check_mappable, wants_a_map
from numpyro_yoaso.svi.parts import Parts, with_cause
from numpyro_yoaso.svi.plan import Plan
from numpyro_yoaso.svi.settings import Settings
from numpyro_yoaso.svi.state import State

__all__ = ["QMCSVI", "YOASOVI", "JamesSteinSVI"]

# The parts of one call, and its first state. That has no frame until it is handed out.
Started = tuple[Assembly | MapAssembly, State]


class Kernel(SVI):
    """What the three kernels share: the methods of `numpyro.infer.SVI`, and `fit`.

    Attributes:
        guide: The guide that was given, or an `AutoMixed`.
        plan: The choices that the latest `init`, `run` or `fit` made from the model's size.
        last_result: The result of the latest `run` or `fit`, also after Ctrl-C.
    """

    loss: ELBO
    _preset: ClassVar[dict[str, str]] = {}

    def __init__(
        self,
        model: Callable,
        guide: Callable | None = None,
        optim: Any = None,
        loss: ELBO | None = None,
        **keywords: Any,
    ) -> None:
        settings = Settings.take_from(keywords, **self._preset)
        if not callable(model) or not (guide is None or callable(guide)):
            raise TypeError(
                "The model and the guide must be functions, in the order model, guide, optim, loss."
            )
        if loss is not None and (isinstance(loss, type) or not hasattr(loss, "loss")):
            raise TypeError(
                f"loss must be an instance of an ELBO, such as Trace_ELBO(), not {loss!r}."
            )
        if isinstance(optim, Minimize):
            raise ValueError(
                "Minimize solves one draw's loss to the end, which leaves no steps to accept, "
                "shrink or average. Leave out optim: the kernel then starts with its own L-BFGS."
            )
        settings.check(model, keywords, type(self).__name__, has_optimizer=optim is not None)
        guide = AutoMixed(model) if guide is None else guide
        super().__init__(model, guide, SGD(0.0) if optim is None else optim, loss)
        self.static_kwargs = keywords
        if optim is None:
            self.optim = None
        self.settings = settings
        self.last_result: Result | None = None
        self._chosen_loss: ELBO | None = None
        if loss is None:
            self.loss = self._chosen_loss = Trace_ELBO()
        self._setups: dict[Layout | None, Setup] = {}
        self.plan: Plan | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_setups": {}, "constrain_fn": None}

    @contextlib.contextmanager
    def _parts(
        self,
        args: Args,
        kwargs: Kwargs,
        forward_mode: bool = False,
        init_params: Params | None = None,
        deadline: float | None = None,
    ) -> Iterator[Parts]:
        kwargs = dict(**kwargs, **self.static_kwargs)
        with model_call(self.model, args, kwargs):
            given = self.model, self.guide, self.optim, self.loss, self.settings
            arguments = adapt_arguments(self.model, args, kwargs)
            yield Parts(
                *given, *arguments, forward_mode, Compiler.of(self), init_params or {}, deadline
            )

    def _start(
        self,
        parts: Parts,
        rng_key: jax.Array,
        init_state: State | SVIState | None = None,
        make_map: Callable[[], Started] | None = None,
    ) -> Started:
        """Read the model anew. A resumed state needs that too, as the kernel may be fresh."""
        if isinstance(self.guide, AutoMixed):
            self.guide.adopt(self.guide.reading_of(parts.traced))
        frame, obstacle = getattr(init_state, "frame", None), ""
        rng_key = rng_key if init_state is None else init_state.rng_key
        if make_map and isinstance(frame, MapFrame) and frame.is_provisional:
            frame = init_state = None
        started: Started | None = None
        try:
            if wants_a_map(parts) and isinstance(frame, MapFrame):
                check_mappable(parts, counts_steps=False)
                started = MapAssembly.resume(parts, frame, rng_key)
            elif wants_a_map(parts) and make_map and init_state is None:
                started = make_map()
        except NoMap as error:
            obstacle = str(error)
        if started is None:
            chooses_loss = self.loss is self._chosen_loss
            own, _ = started = initialize(parts, rng_key, chooses_loss, obstacle)
            self.loss, self.constrain_fn = own.parts.loss, own.frame.constrain
            self._chosen_loss = self.loss if chooses_loss else None
            self._setups.pop(own.frame.layout, None)  # The latest comes last.
            self._setups[own.frame.layout] = own.setup
        assembly, state = started
        self.plan = assembly.plan
        if init_state is None:
            return assembly, state
        resumed = assembly.adopt(init_state)
        if frame:
            assembly.frame = assembly.frame._replace(rivals=frame.rivals)
        if not isinstance(resumed, State) or _form(resumed) != _form(state):
            raise ValueError(
                "init_state is from a kernel with another guide, optimizer, options or data "
                "shapes. To start from its parameters, pass init_params=result.params."
            )
        return assembly, jax.device_put(resumed._replace(frame=None))

    def _assemble(self, parts: Parts, state: State | SVIState) -> Started:
        """For one more step from a state, on its own frame."""
        frame = getattr(state, "frame", None)
        assembly: Assembly | MapAssembly
        if isinstance(frame, MapFrame):
            assembly = MapAssembly(parts, frame)
        elif setup := self._setups.get(
            frame.layout if frame else next(reversed(self._setups), None)
        ):
            assembly = Assembly(parts, dataclasses.replace(setup, frame=frame or setup.frame))
        else:
            raise RuntimeError(
                "The kernel has not seen this state's model and data yet. Call init first, or pass "
                "the state to run or fit as init_state."
            )
        return assembly, assembly.adopt(state)._replace(frame=None)

    def init(
        self, rng_key: jax.Array, *args: Any, init_params: Params | None = None, **kwargs: Any
    ) -> State:
        """The first state, as in `SVI.init`."""
        options.check_start(rng_key)
        with self._parts(args, kwargs, init_params=init_params) as parts:
            assembly, state = self._start(parts, rng_key)
            return state._replace(frame=assembly.frame)

    def get_params(self, svi_state: State) -> Params:
        """The constrained parameters: the average of the iterates, unless `average=False`."""
        if not isinstance(svi_state, State):
            return super().get_params(svi_state)
        frame, x = svi_state.frame, svi_state.average
        if np.ndim(x) > 1:
            return jax.vmap(self.get_params)(svi_state)
        if isinstance(frame, ParamFrame):
            return Compiler.of(self)(ParamFrame.params, frame, x)
        assert frame
        return frame.params(x) if is_transforming() else jax.device_put(frame.params(np.asarray(x)))

    def update(
        self,
        svi_state: State,
        *args: Any,
        forward_mode_differentiation: bool = False,
        **kwargs: Any,
    ) -> tuple[State, jax.Array]:
        """One step, as in `SVI.update`. If it is not finite, it is skipped and its loss is NaN."""
        with self._parts(args, kwargs, forward_mode_differentiation) as parts:
            assembly, state = self._assemble(parts, svi_state)
            state = assembly.warm_up(state)
            state, (loss, _) = assembly.updater(state)(state)
            return state._replace(frame=assembly.frame), loss

    def stable_update(self, svi_state: State, *args: Any, **kwargs: Any) -> tuple[State, jax.Array]:
        """The same as `update`, which is always stable."""
        return self.update(svi_state, *args, **kwargs)

    def evaluate(self, svi_state: State, *args: Any, **kwargs: Any) -> jax.Array:
        """The loss at `get_params(svi_state)`, on the draws that the next step would use."""
        with self._parts(args, kwargs) as parts:
            assembly, state = self._assemble(parts, svi_state)
            return assembly.evaluate(state)

    def run(
        self,
        rng_key: jax.Array,
        num_steps: int,
        *args: Any,
        progress_bar: bool = True,
        stable_update: bool = False,
        forward_mode_differentiation: bool = False,
        init_state: State | None = None,
        init_params: Params | None = None,
        **kwargs: Any,
    ) -> Result:
        """Take exactly `num_steps` steps, as in `SVI.run`. Updates are always stable.

        Raises:
            FitError: If no finite step can be taken.
        """
        options.check_start(rng_key, init_state)
        options.check_count("num_steps", num_steps)
        self.last_result, is_traced = None, is_transforming()
        bar = tqdm(desc="reading the model", total=num_steps, disable=is_traced or not progress_bar)
        with bar, self._parts(args, kwargs, forward_mode_differentiation, init_params) as parts:
            make_map = functools.partial(
                MapAssembly.start, parts, rng_key, 1, bar, counts_steps=True
            )
            assembly, state = self._start(
                parts, rng_key, init_state, None if is_traced else make_map
            )
            if is_traced:
                update = assembly.updater(state)
                state = assembly.warm_up(state)
                state, losses, trace = scan_steps(update, state, num_steps)
                return self._result(assembly, state, losses, trace, UNTESTED)

            def take_steps(loop: Loop) -> Outcome:
                loop.announce("warm-up")
                loop.place(assembly.warm_up(state))
                loop.advance_to(num_steps)
                return UNTESTED

            return self._drive(take_steps, assembly, assembly.loop(state, bar))

    def fit(
        self,
        rng_key: jax.Array,
        *args: Any,
        max_steps: int | None = None,
        max_seconds: float | None = None,
        tolerance: float | None = None,
        num_starts: int | None = None,
        init_params: Params | None = None,
        init_state: State | None = None,
        progress_bar: bool = True,
        forward_mode_differentiation: bool = False,
        **kwargs: Any,
    ) -> Result:
        """Step until the answer is accurate, then stop. Warns if it is not.

        Args:
            rng_key: A JAX key of either kind.
            *args: The model's arguments. Unknown keywords go to the model too.
            max_steps: When to give up. `kernel.plan` shows the default, as for `tolerance` and
                `num_starts`.
            max_seconds: When to give up by the clock, in place of the default `max_steps`.
            tolerance: How many nats the ELBO may be short of the guide's best.
            num_starts: How many starts to try; the best is kept. By default 1 with `init_params`.
            init_params: Values for `param` sites at the first start.
            init_state: An earlier result's state, to go on from.
            progress_bar: Whether to show progress.
            forward_mode_differentiation: As in `SVI.run`.

        Raises:
            FitError: If no finite step can be taken.
            IndexError: If an index is past the end of what it indexes, or a code is negative.
        """
        given = {"max_steps": max_steps, "tolerance": tolerance, "num_starts": num_starts}
        given["max_seconds"], deadline = max_seconds, options.deadline_after(max_seconds)
        options.check_start(rng_key, init_state)
        options.check_fit_arguments(self.model, args, kwargs | self.static_kwargs)
        options.check_fit_options(self.model, given, is_resuming=init_state is not None)
        if is_transforming():
            raise TypeError(
                "fit decides when to stop, so it cannot be used under jit or vmap. Use run."
            )
        self.last_result = None
        bar = tqdm(desc="reading the model", unit=" steps", disable=not progress_bar)
        own = forward_mode_differentiation, init_params, deadline
        with bar, self._parts(args, kwargs, *own) as parts:
            count = num_starts or (1 if init_params else None)
            check = functools.cache(lambda: check_model(parts.call, parts.traced))
            # The check runs while the map's programs compile.
            make_map = functools.partial(
                MapAssembly.start, parts, rng_key, count, bar, meanwhile=check
            )
            assembly, state = self._start(parts, rng_key, init_state, make_map)
            check()

            def params_of(state: State) -> Params:
                return self.get_params(state._replace(frame=assembly.frame))

            plan, is_published = assembly.plan, self.settings.acceptance == "published"
            patience = self.settings.patience if is_published else None
            goal = Goal(
                max_steps or (ENDLESS if deadline else plan.max_steps),
                tolerance or plan.tolerance,
                patience,
                params_of,
            )
            loop = assembly.loop(state, bar)

            def converge(loop: Loop) -> Outcome:
                return with_cause(
                    assembly.converge(loop, goal, count), parts, params_of(loop.state)
                )

            result = self._drive(converge, assembly, loop)
        result.num_evaluations = loop.evaluations
        warn_about(result)
        return result

    def _drive(
        self, task: Callable[[Loop], Outcome], assembly: Assembly | MapAssembly, loop: Loop
    ) -> Result:
        def finish(outcome: Outcome) -> Result:
            progress = loop.progress
            result = self._result(assembly, progress.state, *progress.losses_and_trace(), outcome)
            self.last_result = result
            return result

        try:
            return finish(task(loop))
        except KeyboardInterrupt:
            raise Interrupted(finish(INTERRUPTED)) from None
        except OutOfTime:
            return finish(OUT_OF_TIME)
        except NoProgress:
            raise assembly.explain(loop.state) from None

    def _result(
        self,
        assembly: Assembly | MapAssembly,
        state: State,
        losses: jax.Array,
        trace: Trace,
        outcome: Outcome,
    ) -> Result:
        state, parts = state._replace(frame=assembly.frame), assembly.parts
        shapes = array_shapes(self.model, parts.args, parts.kwargs)
        return Result(
            self.get_params(state),
            state,
            losses,
            trace,
            data_shapes=shapes,
            stages=assembly.stages,
            rivals=assembly.frame.rivals.names,
            **outcome._asdict(),
        )


def _form(state: State) -> tuple[jax.tree_util.PyTreeDef, list[Shape]]:
    """The state's structure and shapes, whichever kind of key it holds."""
    leaves, structure = jax.tree.flatten(state._replace(rng_key=state.step, frame=None))
    return structure, [np.shape(leaf) for leaf in leaves]


class YOASOVI(Kernel):
    """One draw a step, accepted or rejected, so that the fit corrects itself.

    Each step is tested on a fresh draw, and kept with probability `min(1, 1 - M D / s)`: `D` is
    the rise in that draw's loss, and `s` the noise of a draw. After Dayta (2024), *You Only Accept
    Samples Once*, arXiv:2406.02838.

    Example:
        `YOASOVI(model).fit(key, X, y)`, or `YOASOVI(model, guide, optim).run(key, 1000, X, y)`.

    Args:
        model: A NumPyro model.
        guide: By default `AutoMixed(model)`.
        optim: A NumPyro or Optax optimizer. Without one the kernel tunes itself.
        loss: By default `Trace_ELBO()`, or one that suits the guide's discrete sites.
        **keywords: The options below. Any other keyword is a static argument of the model.

    Options:
        draws: `"iid"`, `"sobol"` or `"halton"`.
        acceptance: `"paired"`, `"published"` or None.
        form: `"linear"` or `"metropolis"`.
        tempering: `M`, as a number or a function of the step, from 1. By default 3 for the paired
            rule and `3 log t` for the published one.
        patience: How many rejections in a row end `fit` under the published rule: 100.
        shrinkage: `"unbiased"`, `"published"` or None.
        average: Whether to report an average of the iterates: True.
        warm_up: Whether a self-tuned kernel starts with L-BFGS on fixed draws: True.
        curvature: Whether a self-tuned kernel learns the curvature as it goes: True.
    """

    _preset: ClassVar = {"acceptance": "paired"}


class QMCSVI(Kernel):
    """SVI on scrambled Sobol' points, or Halton points with `draws="halton"`.

    The loss's particles form one point set. With one particle, or with a loss that couples its
    particles, each walks through a set of 256 points across steps. After Buchholz, Wenzel and
    Mandt (2018), *Quasi-Monte Carlo Variational Inference*.

    The arguments and options are those of `YOASOVI`.
    """

    _preset: ClassVar = {"draws": "sobol"}


class JamesSteinSVI(Kernel):
    """SVI with positive-part James-Stein shrinkage, `max(0, 1 - (p - 3) var / |z|^2)`.

    Steps shrink as the gradient sinks into its noise. By default the factor comes from earlier
    steps and scales the optimizer's update, which keeps the fixed point unbiased.
    `shrinkage="published"` shrinks each gradient by its own factor, as in Dayta (2024), *Variance
    Control for Black Box Variational Inference Using the James-Stein Estimator*.

    The arguments and options are those of `YOASOVI`.
    """

    _preset: ClassVar = {"shrinkage": "unbiased"}
