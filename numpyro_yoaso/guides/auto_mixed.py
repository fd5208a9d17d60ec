"""An autoguide for continuous and discrete latents."""

import copy
import dataclasses
import math
from collections.abc import Callable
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
from numpyro_yoaso.core.options import check_positive
from numpyro_yoaso.density.arguments import adapt_arguments, array_shapes
from numpyro_yoaso.density.description import describe
from numpyro_yoaso.density.enumeration import Group
from numpyro_yoaso.density.runs import ModelRun
from numpyro_yoaso.density.sites import use_rows
from numpyro_yoaso.guides.gaussian import AUXILIARY, Gaussian, split
from numpyro_yoaso.guides.reading import Reading
from numpyro_yoaso.guides.transported import NoiseTransform, Transported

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

    def read(self, args: tuple, kwargs: dict, known: Reading | None = None) -> Reading:
        """The model as it is now, on these arguments and under the handlers around this call."""
        run = ModelRun.here(self.model, *adapt_arguments(self.model, args, kwargs))
        description = describe(run)
        if known and description.latents.keys() - known.description.latents.keys():
            return known  # The observations were left out.
        sites = description.of_kind("continuous")
        gaussian = Gaussian(sites, self.prefix, self.init_scale, self.max_full_rank)
        return Reading.of(run, description, gaussian)

    def adopt(self, reading: Reading) -> None:
        """Make `reading` the fitted one. Traced data do not displace others of their shapes."""
        old = self.reading
        if is_transforming() and old and self._shapes(old) == self._shapes(reading):
            reading = dataclasses.replace(reading, run=old.run)
        self.reading = reading

    def _shapes(self, reading: Reading) -> dict[str, tuple[int, ...]]:
        return array_shapes(self.model, reading.run.args, reading.run.kwargs)

    def on(self, reading: Reading) -> "AutoMixed":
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

    def _reading_for(self, params: dict, args: tuple, kwargs: dict) -> Reading:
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
        return self.reading.groups if self.reading else ()

    def unpack(self, vector: Any) -> dict[str, jax.Array]:
        """Split a vector like `auto_loc` into the sites' unconstrained values."""
        return split(vector, self._fitted.gaussian.joint)

    def __call__(self, *args: Any, **kwargs: Any) -> dict[str, jax.Array]:
        params = _substituted()
        # Predictive masks the guide, and gives it new inputs, often without the observations.
        if numpyro.get_mask() is False and params:
            reading = self._reading_for(params, args, kwargs)
            run = reading.run
        else:
            reading = self.reading = self.reading or self.read(args, kwargs)
            args, kwargs = adapt_arguments(self.model, args, kwargs)
            if array_shapes(self.model, args, kwargs) != self._shapes(reading):
                reading = self.read(args, kwargs)  # as for a loader's short last batch
            run = ModelRun.here(self.model, args, kwargs).but(fixed=reading.run.fixed)
        plates = self.plates(reading, args, kwargs)
        free = self._draw(reading, run, params, plates)
        return reading.with_turns(params, declare=True).declare(free, plates, run)

    def plates(self, reading: Reading, args: tuple, kwargs: dict) -> dict[str, Any]:
        """Those that the latents lie in."""
        given = self.create_plates(*args, **kwargs) if self.create_plates else []
        plates = {p.name: p for p in ([given] if isinstance(given, numpyro.plate) else given)}
        for site in reading.description.latents.values():
            for frame in site.frames:
                if frame.name not in plates:
                    plates[frame.name] = numpyro.plate(*frame)
        return plates

    def _draw(self, reading: Reading, run: ModelRun, params: dict, plates: dict) -> dict:
        gaussian = reading.gaussian
        free = gaussian.sample(plates, lambda key: run.find_start(self.init_loc_fn, key))
        if not (transported := Transported.among(params, self.prefix, declare=True)):
            return free
        flat, volume = transported(gaussian.flatten(free)[:, None])
        delta = dist.Delta(0.0, -volume[0], validate_args=False)
        numpyro.sample(f"_{self.prefix}_transport", delta, infer=AUXILIARY)
        return split(flat[:, 0], gaussian.shapes)

    def _all_sites(
        self, reading: Reading, run: ModelRun, params: dict, key: jax.Array, free: Any = None
    ) -> dict[str, jax.Array]:
        """The latents on all the rows, drawn or at `free`, and `run`'s deterministic sites."""
        rows, names = reading.description.all_rows, reading.description.names_of("deterministic")
        with handlers.block(), handlers.seed(rng_seed=key), handlers.substitute(data=params):
            with use_rows(None, rows), handlers.mask(mask=False):
                plates = self.plates(reading, reading.run.args, reading.run.kwargs)
                drawn = self._draw(reading, reading.run, params, plates) if free is None else free
                values = reading.with_turns(params).declare(
                    drawn, plates, reading.run, free is not None
                )
            trace = run.but(rows=rows, key=key).trace(values) if names else {}
        return values | {name: trace[name]["value"] for name in names if name in trace}

    def sample_posterior(
        self,
        rng_key: jax.Array,
        params: dict,
        *args: Any,
        sample_shape: tuple[int, ...] = (),
        **kwargs: Any,
    ) -> dict[str, jax.Array]:
        """Draws of the latent and deterministic sites, on these data or else the fitted ones."""
        reading = self._reading_for(params, args, kwargs)
        run = reading.run
        if args or kwargs:
            args, kwargs = adapt_arguments(self.model, args, kwargs)
            run = run.but(args=args, kwargs=kwargs)
        size = max([reading.values_per_draw, *map(np.size, jax.tree.leaves(params))])
        draws = map_in_chunks(
            lambda key: self._all_sites(reading, run, params, key),
            jax.random.split(rng_key, math.prod(sample_shape)),
            chunk_size_for(size),
        )
        return jax.tree.map(lambda leaf: leaf.reshape(tuple(sample_shape) + leaf.shape[1:]), draws)

    def _at_quantiles(self, params: dict, quantiles: Any) -> dict[str, jax.Array]:
        reading, levels = self._reading_for(params, (), {}), jnp.asarray(quantiles)
        gaussian = reading.gaussian
        if Transported.among(params, self.prefix):
            most, least = _QUANTILE_DRAWS
            count = 2 ** int(math.log2(np.clip(4 * VALUES_IN_A_CHUNK / gaussian.size, least, most)))
            transform = NoiseTransform(gaussian, params)
            draws = map_in_chunks(lambda e: transform(e), _even_noise(count, gaussian.size))
            flat = jnp.quantile(draws, levels, axis=0)
        else:
            flat = gaussian.mean(params) + ndtri(levels)[:, None] * gaussian.sds(params)
        key = jax.random.key(0)
        return jax.vmap(lambda free: self._all_sites(reading, reading.run, params, key, free))(
            split(flat, gaussian.shapes)
        )

    def median(self, params: dict) -> dict[str, jax.Array]:
        """The continuous latents' medians, and the discrete ones' likeliest values given those."""
        return {name: value[0] for name, value in self._at_quantiles(params, [0.5]).items()}

    def quantiles(self, params: dict, quantiles: Any) -> dict[str, jax.Array]:
        """The continuous latents' quantiles, stacked along a first axis."""
        values = self._at_quantiles(params, quantiles)
        return {name: values[name] for name in self._fitted.gaussian.sites}

    # The rest is what NumPyro asks of an AutoContinuous, as NeuTraReparam does.

    @property
    def prototype_trace(self) -> dict | None:
        if self.reading is None:
            return None
        trace = self.reading.run.trace_at_zero()
        return {name: site for name, site in trace.items() if site["type"] != "deterministic"}

    @prototype_trace.setter
    def prototype_trace(self, _: None) -> None:
        self.reading = None

    @property
    def latent_dim(self) -> int:
        return self._fitted.gaussian.size

    def get_base_dist(self) -> dist.Distribution:
        return dist.Normal(jnp.zeros(self.latent_dim)).to_event(1)

    def get_transform(self, params: dict) -> NoiseTransform:
        """The map from standard normal noise to the unconstrained latents."""
        if self.groups:
            raise NotImplementedError("A guide with discrete latents is no transform of noise.")
        return NoiseTransform(self._fitted.gaussian, params)

    def _get_posterior(self) -> dist.Distribution:
        return self.get_posterior(_substituted())

    def _unpack_latent(self, flat: jax.Array) -> dict[str, jax.Array]:
        return split(flat, self._fitted.gaussian.shapes)

    def _unpack_and_constrain(self, flat: jax.Array, params: dict) -> dict[str, jax.Array]:
        reading, key = self._fitted, jax.random.key(0)
        values = map_in_chunks(
            lambda one: self._all_sites(
                reading, reading.run, params, key, self._unpack_latent(one)
            ),
            flat.reshape(-1, flat.shape[-1]),
        )
        return jax.tree.map(lambda leaf: leaf.reshape(flat.shape[:-1] + leaf.shape[1:]), values)


def _substituted() -> dict[str, Any]:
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
