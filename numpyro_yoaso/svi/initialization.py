"""What one run of the model and the guide tells a kernel, and the combinations that it refuses."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Container

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import handlers
from numpyro.distributions.transforms import IdentityTransform, Transform
from numpyro.infer import ELBO, SVI, Trace_ELBO, TraceEnum_ELBO
from numpyro.infer.svi import SVIState
from numpyro.optim import SGD

from numpyro_yoaso.core.compat import Message
from numpyro_yoaso.core.layout import Args, Kwargs, MutableState, Params
from numpyro_yoaso.core.staging import Compiler, Staged, stage
from numpyro_yoaso.density.arguments import is_array
from numpyro_yoaso.density.sites import (
    is_discrete_latent,
    is_latent,
    log_prob_or_impossible,
    sample_sites,
    subsampled_plates,
)
from numpyro_yoaso.svi.score_elbo import Score_ELBO, Site
from numpyro_yoaso.svi.sweep import Plate

_SCORE_PARTICLES = 8


@dataclasses.dataclass
class Initialization:
    model_trace: dict[str, Site]
    guide_trace: dict[str, Site]
    params: Params  # unconstrained
    constrain_fn: functools.partial[Params]
    mutable_state: MutableState
    rng_key: jax.Array

    @classmethod
    def run(
        cls,
        model: Callable,
        guide: Callable,
        loss: ELBO,
        rng_key: jax.Array,
        init_params: Params | None,
        args: Args,
        kwargs: Kwargs,
        call: Compiler | None = None,
    ) -> Initialization:
        """NumPyro's own initialization, with the traces kept.

        With `call` it is one program, and not hundreds of single operations, and the traces have
        only shapes. That needs a guide which keeps nothing of a run.
        """
        # `check` replaces NumPyro's warning about discrete sites with an error.
        lenient = copy.copy(loss or Trace_ELBO())
        lenient.can_infer_discrete = True
        traced = [_Recorded(model), _Recorded(guide)]
        svi = SVI(*traced, SGD(0.0), lenient)

        def first_state(key: jax.Array) -> SVIState:
            return svi.init(key, *args, init_params=init_params, **kwargs)

        def checked(key: jax.Array) -> tuple[SVIState, jax.Array]:
            state, sites = first_state(key), sample_sites(traced[0].sites)
            return state, jnp.array([jnp.sum(log_prob_or_impossible(site)) for site in sites]).sum()

        if call:
            init_params = jax.device_put(init_params)  # A traced index cannot read NumPy's arrays.
            state, density = call(Staged.__call__, stage(checked, rng_key), rng_key, work=0)
            bounds = jax.tree.leaves(svi.constrain_fn.args)
        # Only a plain run can try other starts, name a fault, or keep bounds that it computed.
        if not (call and np.isfinite(density)) or any(
            isinstance(b, jax.core.Tracer) for b in bounds
        ):
            state = first_state(rng_key)
        params = svi.optim.get_params(state.optim_state)
        traces = traced[0].sites, traced[1].sites
        return cls(*traces, params, svi.constrain_fn, state.mutable_state, state.rng_key)

    @property
    def transforms(self) -> dict[str, Transform]:
        return self.constrain_fn.args[0]

    def weights(self, others: Container[str]) -> tuple[str, ...]:
        """A network's parameters: trees, or matrices and their biases that no latent is like."""
        latents = [s["value"] for s in self.guide_trace.values() if is_latent(s)]
        shapes, sizes = {*map(jnp.shape, latents)}, {*self.subsampled.values()}
        trees = [name for name, value in self.params.items() if not is_array(value)]
        arrays = {
            name: jnp.ndim(value)
            for name, value in self.params.items()
            if name not in trees
            and name not in others
            and isinstance(self.transforms[name], IdentityTransform)
            and not (jnp.shape(value) in shapes or sizes & {*jnp.shape(value)})
        }
        return *trees, *(arrays if max(arrays.values(), default=0) > 1 else ())

    def _undifferentiable_sites(self) -> list[str]:
        return [
            n
            for n, s in self.guide_trace.items()
            if is_discrete_latent(s) and not s["fn"].has_rsample
        ]

    def _unguided_sites(self) -> list[str]:
        return [
            n
            for n, s in self.model_trace.items()
            if is_discrete_latent(s) and n not in self.guide_trace
        ]

    def _enumerates(self) -> bool:
        sites = sample_sites(self.model_trace) + sample_sites(self.guide_trace)
        return any(is_latent(site) and site["infer"].get("enumerate") for site in sites)

    def default_loss(self) -> ELBO:
        if self._enumerates() and (self._unguided_sites() or self._undifferentiable_sites()):
            return TraceEnum_ELBO()
        if self._undifferentiable_sites():
            return Score_ELBO(_SCORE_PARTICLES, pathwise=True)
        return Trace_ELBO()

    def check(self, loss: ELBO) -> None:
        name = type(loss).__name__
        if not getattr(loss, "can_infer_discrete", False):
            if sites := self._undifferentiable_sites():
                raise ValueError(
                    f"{name} cannot differentiate the guide's discrete sites {sites}. Leave out "
                    "loss, or use Score_ELBO, TraceGraph_ELBO or a straight-through distribution."
                )
            if sites := self._unguided_sites():
                raise ValueError(
                    f"The guide leaves out the discrete sites {sites}, and {name} cannot sum over "
                    "them. If they are data, pass the data. Otherwise leave out the guide, or mark "
                    "them with infer={'enumerate': 'parallel'} and use TraceEnum_ELBO."
                )
        with_state = getattr(type(loss), "loss_with_mutable_state", ELBO.loss_with_mutable_state)
        if jax.tree.leaves(self.mutable_state) and with_state is ELBO.loss_with_mutable_state:
            raise ValueError(
                f"{name} cannot carry the mutable sites {list(self.mutable_state or ())}. Use "
                "Trace_ELBO, TraceMeanField_ELBO, QMC_ELBO or Score_ELBO."
            )
        for site, value in self.params.items():
            if not all(jnp.issubdtype(v.dtype, jnp.floating) for v in jax.tree.leaves(value)):
                raise TypeError(
                    f"Parameter {site!r} has no gradient, as it is not a float. Write 1.0 for 1."
                )

    def is_smooth(self, loss: ELBO) -> bool:
        """Whether the gradient on a fixed draw is that of the loss on that draw."""
        sites = [site for site in self.guide_trace.values() if is_latent(site)]
        if isinstance(loss, Score_ELBO) and any(map(loss.is_scored, sites)):
            return False
        if isinstance(loss, TraceEnum_ELBO):
            sites = [site for site in sites if not site["infer"].get("enumerate")]
        is_scored = getattr(loss, "can_infer_discrete", False)
        return not any(
            is_discrete_latent(s) or (is_scored and not s["fn"].has_rsample) for s in sites
        )

    @property
    def subsampled(self) -> dict[str, int]:
        return subsampled_plates(self.model_trace) | subsampled_plates(self.guide_trace)

    @property
    def random_plates(self) -> tuple[Plate, ...]:
        """The subsampled plates, if all of them draw their own rows."""
        sizes, traces = self.subsampled, (self.model_trace, self.guide_trace)
        sites = [trace[name] for trace in traces for name in sizes if name in trace]
        drawn = {s["name"]: len(s["value"]) for s in sites if s["kwargs"]["rng_key"] is not None}
        if drawn.keys() != sizes.keys():
            return ()
        return tuple(Plate(name, size, drawn[name]) for name, size in sizes.items())


class _Recorded(handlers.Messenger):
    """Keeps a function's sites, as they are once every handler has seen them."""

    def __init__(self, fn: Callable) -> None:
        super().__init__(fn)
        self.sites: dict[str, Site] = {}

    def postprocess_message(self, msg: Message) -> None:
        if msg["type"] in ("sample", "plate"):
            self.sites[msg["name"]] = msg
