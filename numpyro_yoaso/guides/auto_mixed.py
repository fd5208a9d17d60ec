"""An autoguide for continuous and discrete latents."""

import copy
import dataclasses
import functools
import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax.scipy.special import ndtri
from numpyro import handlers
from numpyro.infer import init_to_uniform
from numpyro.infer.autoguide import AutoContinuous
from scipy.stats import qmc

from numpyro_yoaso.core.chunks import VALUES_IN_A_CHUNK, chunk_size_for, map_in_chunks
from numpyro_yoaso.core.compat import active_handlers, is_transforming
from numpyro_yoaso.core.keys import constant_key
from numpyro_yoaso.core.layout import Args, Array, Kwargs, Params
from numpyro_yoaso.core.options import check_positive
from numpyro_yoaso.core.staging import Compiler
from numpyro_yoaso.density.arguments import adapt_arguments, array_shapes
from numpyro_yoaso.density.density import Arrays, Traced, trace_density
from numpyro_yoaso.density.groups import Group
from numpyro_yoaso.density.runs import ModelRun, init_near_zero
from numpyro_yoaso.density.sites import Trace, use_rows
from numpyro_yoaso.guides.gaussian import AUXILIARY, Gaussian, Plates
from numpyro_yoaso.guides.reading import Reading
from numpyro_yoaso.guides.transported import NoiseTransform, Transported, declare_map

_QUANTILE_DRAWS = 8192, 512  # at most, and at least


class AutoMixed(AutoContinuous):
    """The default guide: skewed hyperparameters, and the other latents given those.

    It is a Gaussian, full rank over the smallest global sites and mean-field over the rest. A
    self-tuned `fit` or `run` adds a transport map to the parameters, taken from the model's
    curvature. That skews the hyperparameters, and gives the other latents a sparse covariance that
    changes with them. Discrete latents are drawn from their exact posterior given the continuous
    ones, where their rows are independent, form a Markov chain, or have few combinations.
    Otherwise they are mean-field. The guide supplies their gradient, so it works with `Trace_ELBO`.

    Args:
        model: A NumPyro model whose discrete latents have finite support.
        prefix: As in NumPyro's autoguides, like the next two.
        init_loc_fn: Where the continuous latents start.
        create_plates: A function of the model's arguments that makes its subsampled plates.
        init_scale: The Gaussian's first standard deviation.
        max_full_rank: How many latents may share the Gaussian's covariance matrix. With 0 the
            guide is mean-field, and gets no transport map.
    """

    def __init__(
        self,
        model: Callable,
        *,
        prefix: str = "auto",
        init_loc_fn: Callable = init_to_uniform,
        create_plates: Callable | None = None,
        init_scale: float = 0.1,
        max_full_rank: int = 128,
    ) -> None:
        check_positive("init_scale", init_scale)
        super().__init__(model, prefix=prefix, init_loc_fn=init_loc_fn, create_plates=create_plates)
        self.init_scale, self.max_full_rank = init_scale, max_full_rank
        self.reading: Reading | None = None

    def read(self, args: Args, kwargs: Kwargs, known: Reading | None = None) -> Reading:
        """The model as it is now, on these arguments and under the handlers around this call."""
        traced = trace_density(
            ModelRun.here(self.model, *adapt_arguments(self.model, args, kwargs))
        )
        if known and traced.description.latents.keys() - known.description.latents.keys():
            return known  # The observations were left out.
        return self.reading_of(traced)

    def reading_of(self, traced: Traced) -> Reading:
        gaussian = Gaussian.of(traced.description, self.prefix, self.max_full_rank)
        return Reading.of(Compiler.of(self), traced, gaussian)

    def adopt(self, reading: Reading) -> None:
        """Make `reading` the fitted one. Traced data do not displace others of their shapes."""
        old = self.reading
        if is_transforming() and old and self._shapes(old) == self._shapes(reading):
            reading = dataclasses.replace(reading, run=old.run)
        self.reading = reading

    def _shapes(self, reading: Reading) -> dict[str, tuple[int, ...]]:
        return array_shapes(self.model, reading.run.args, reading.run.kwargs)

    def on(self, reading: Reading) -> AutoMixed:
        """A copy that is fitted to other data."""
        guide = copy.copy(self)
        guide.reading = reading
        return guide

    @property
    def _fitted(self) -> Reading:
        if self.reading is None:
            raise RuntimeError(
                "The guide has not seen the model's data yet. Pass the fitted arguments to "
                "sample_posterior, or call kernel.init(key, *args) first."
            )
        return self.reading

    def _reading_for(self, params: Params, args: Args, kwargs: Kwargs) -> Reading:
        """That of the given data if they hold the observations, and otherwise the fitted one."""
        known = self.reading
        is_known = known is not None and known.gaussian.fits(params)
        if args or kwargs or not known:
            reading = self.read(args, kwargs, known if is_known else None)
            if reading.gaussian.fits(params):
                return reading
        if known and is_known and not (known.runs_model and (args or kwargs)):
            return known
        raise ValueError(
            "These params are not those of the model's latents on these arguments. Pass the "
            "arguments that were fitted, observations too, or first call kernel.init with them. "
            "To predict for new rows or groups, use numpyro_yoaso.predict."
        )

    @property
    def groups(self) -> tuple[Group, ...]:
        """The discrete sites that interact, and whether each group is summed out exactly."""
        return self.reading.treatment.groups if self.reading else ()

    def unpack(self, vector: Array) -> dict[str, Array]:
        """Split a vector like `auto_loc` into the sites' unconstrained values."""
        return self._fitted.gaussian.joint.split(vector)

    def __call__(self, *args: Any, **kwargs: Any) -> Arrays:
        params = _substituted()
        # Predictive masks the guide, and gives it new inputs, often without the observations.
        if numpyro.get_mask() is False and params:
            reading = self._reading_for(params, args, kwargs)
        else:
            reading = self.reading = self.reading or self.read(args, kwargs)
            args, kwargs = adapt_arguments(self.model, args, kwargs)
            if array_shapes(self.model, args, kwargs) != self._shapes(reading):
                reading = self.read(args, kwargs)  # as for a loader's short last batch
            run = ModelRun.here(self.model, args, kwargs).but(fixed=reading.run.fixed)
            reading = dataclasses.replace(reading, run=run)
        plates = self._plates(reading, args, kwargs)
        return reading.declare(self._draw(reading, params, plates), plates, params)

    def _plates(self, reading: Reading, args: Args, kwargs: Kwargs) -> Plates:
        given = self.create_plates(*args, **kwargs) if self.create_plates else []
        plates = {p.name: p for p in ([given] if isinstance(given, numpyro.plate) else given)}
        frames = {f for site in reading.description.samples.values() for f in site.frames}
        uses = Counter(frame.name for frame in frames)
        for site in reading.description.latents.values():
            for frame in site.frames:
                # A model would replay a plate of one name at the wrong size.
                if frame.name not in plates and (uses[frame.name] == 1 or frame.batch < frame.size):
                    plates[frame.name] = numpyro.plate(*frame)
        return lambda frame: plates.get(frame.name)

    def _draw(self, reading: Reading, params: Params, plates: Plates) -> Arrays:
        gaussian = reading.gaussian
        start = functools.partial(reading.run.find_start, self.init_loc_fn)
        sites = reading.description.of_kind("continuous")
        free = gaussian.sample(sites, plates, self.init_scale, start)
        declare_map(params, self.prefix)
        if not (transported := Transported.among(params, self.prefix)):
            return free
        flat, volume = transported(gaussian.packing.join(free)[None])
        delta = dist.Delta(0.0, -volume[0], validate_args=False)
        numpyro.sample(f"_{self.prefix}_transport", delta, infer=AUXILIARY)
        return gaussian.packing.split(flat[0])

    def _all_sites(
        self,
        reading: Reading,
        run: ModelRun,
        params: Params,
        key: jax.Array,
        free: Arrays | None = None,
    ) -> Arrays:
        """The latents on all the rows, drawn or at `free`, and `run`'s deterministic sites."""
        rows, names = reading.description.all_rows, reading.description.of_kind("deterministic")
        with (
            handlers.block(),
            handlers.seed(rng_seed=key),
            handlers.substitute(data=params),
            use_rows(None, rows),
            handlers.mask(mask=False),
        ):
            plates = self._plates(reading, reading.run.args, reading.run.kwargs)
            drawn = self._draw(reading, params, plates) if free is None else free
            values = reading.declare(drawn, plates, params, takes_mode=free is not None)
        fixed = {**run.fixed, **params, **values}
        trace = run.but(rows=rows, fixed=fixed).trace(key) if names else {}
        return values | {name: trace[name]["value"] for name in names if name in trace}

    def sample_posterior(
        self,
        rng_key: jax.Array,
        params: Params,
        *args: Any,
        sample_shape: tuple[int, ...] = (),
        **kwargs: Any,
    ) -> Arrays:
        """Draws of the latent and deterministic sites, on these data or else the fitted ones."""
        reading = self._reading_for(params, args, kwargs)
        run = reading.run
        if args or kwargs:
            args, kwargs = adapt_arguments(self.model, args, kwargs)
            run = run.but(args=args, kwargs=kwargs)
        width = reading.description.num_values * reading.num_runs
        size = max([width, *map(np.size, jax.tree.leaves(params))])
        draws = map_in_chunks(
            lambda key: self._all_sites(reading, run, params, key),
            jax.random.split(rng_key, math.prod(sample_shape)),
            chunk_size_for(size),
        )
        return jax.tree.map(lambda leaf: leaf.reshape(tuple(sample_shape) + leaf.shape[1:]), draws)

    def _at_quantiles(self, params: Params, quantiles: Sequence[float]) -> Arrays:
        reading, levels = self._reading_for(params, (), {}), jnp.asarray(quantiles)
        gaussian, size = reading.gaussian, reading.gaussian.packing.size
        if Transported.among(params, self.prefix):
            most, least = _QUANTILE_DRAWS
            count = 2 ** int(math.log2(np.clip(4 * VALUES_IN_A_CHUNK / size, least, most)))
            transform = NoiseTransform(gaussian, params)
            flat = jnp.quantile(
                map_in_chunks(lambda e: transform(e), _even_noise(count, size)), levels, 0
            )
        else:
            affine = gaussian.affine(params)
            flat = affine.loc + ndtri(levels)[:, None] * affine.sds
        return self._unpack_and_constrain(flat, params, reading)

    def median(self, params: Params) -> Arrays:
        """The continuous latents' medians, and the discrete ones' likeliest values given those."""
        return {name: value[0] for name, value in self._at_quantiles(params, [0.5]).items()}

    def quantiles(self, params: Params, quantiles: Sequence[float]) -> Arrays:
        """The continuous latents' quantiles, stacked along a first axis."""
        values = self._at_quantiles(params, quantiles)
        return {name: values[name] for name in self._fitted.description.of_kind("continuous")}

    # The rest is what NumPyro asks of an AutoContinuous, as NeuTraReparam does.

    @property
    def prototype_trace(self) -> Trace | None:
        if self.reading is None:
            return None
        trace = self.reading.run.trace_from(constant_key(), init_near_zero)
        return {name: site for name, site in trace.items() if site["type"] != "deterministic"}

    @prototype_trace.setter
    def prototype_trace(self, _: None) -> None:
        self.reading = None

    @property
    def latent_dim(self) -> int:
        return self._fitted.gaussian.packing.size

    def get_base_dist(self) -> dist.Distribution:
        return dist.Normal(jnp.zeros(self.latent_dim)).to_event(1)

    def get_transform(self, params: Params) -> NoiseTransform:
        """The map from standard normal noise to the unconstrained latents."""
        if self.groups:
            raise NotImplementedError("A guide with discrete latents is no transform of noise.")
        return NoiseTransform(self._fitted.gaussian, params)

    def _get_posterior(self) -> dist.Distribution:
        return self.get_posterior(_substituted())

    def _unpack_latent(self, flat: jax.Array) -> Arrays:
        return self._fitted.gaussian.packing.split(flat)

    def _unpack_and_constrain(
        self, flat: jax.Array, params: Params, reading: Reading | None = None
    ) -> Arrays:
        own, key = reading or self._fitted, constant_key()
        values = map_in_chunks(
            lambda one: self._all_sites(own, own.run, params, key, own.gaussian.packing.split(one)),
            flat.reshape(math.prod(flat.shape[:-1]), flat.shape[-1]),
        )
        return jax.tree.map(lambda leaf: leaf.reshape(flat.shape[:-1] + leaf.shape[1:]), values)


def _substituted() -> Params:
    """The values that the handlers around this call give to `param` sites."""
    given: dict[str, Any] = {}
    for handler in active_handlers():
        if isinstance(handler, handlers.substitute):
            given = {**(handler.data or {}), **given}
    return given


def _even_noise(count: int, size: int) -> jax.Array:
    """Standard normal draws in mirrored pairs, stratified in each dimension."""
    half = qmc.LatinHypercube(size, seed=0).random(count // 2)
    return ndtri(np.concatenate([half, 1 - half]).clip(1e-6, 1 - 1e-6))
