"""The posterior as a guide's noise sees it, where a good guide makes it a standard normal."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import handlers
from numpyro.infer.autoguide import AutoContinuous, AutoGuide, AutoNormal

from numpyro_yoaso.analysis.batches import SEED, Batched, keys_of
from numpyro_yoaso.analysis.fitted import Fitted
from numpyro_yoaso.analysis.roles import Roles, guided_values
from numpyro_yoaso.core.compat import latent_unpacker
from numpyro_yoaso.core.staging import Staged, stage
from numpyro_yoaso.density.arguments import named_arrays
from numpyro_yoaso.density.description import takes_all_rows
from numpyro_yoaso.guides import AutoMixed
from numpyro_yoaso.guides.gaussian import numbered, split
from numpyro_yoaso.guides.reading import Reading
from numpyro_yoaso.guides.stock import blocks_of, parts_of
from numpyro_yoaso.guides.transported import NoiseTransform, is_transport_name
from numpyro_yoaso.laplace.probe import LANES, Dynamics
from numpyro_yoaso.laplace.transport import skewed

# From noise to the flat latents and the log determinant, with the draws along the last axis.
Map = Callable[[jax.Array], tuple[jax.Array, jax.Array]]


class NotRefinable(ValueError):
    """Chains cannot be run on this guide and model. The message says why."""


@dataclasses.dataclass(frozen=True)
class Target:
    """A model's density, and a map onto its latents.

    Attributes:
        guide_noise: Takes standard normal noise to the map's input, as the guide would.
    """

    fitted: Fitted
    reading: Reading
    to_latents: Map
    guide_noise: Callable[[jax.Array], jax.Array]

    @classmethod
    def of(cls, fitted: Fitted, roles: Roles) -> "Target":
        guide = fitted.guide
        if roles.point_masses:
            raise NotRefinable(f"the guide is a point estimate of {', '.join(roles.point_masses)}")
        if not isinstance(guide, AutoGuide):
            raise NotRefinable("a hand-written guide is no map from noise; use an autoguide")
        if not roles.continuous:
            raise NotRefinable("the model has no continuous latents")
        reading = getattr(guide, "reading", None)
        reading = reading or AutoMixed(fitted.model).read(fitted.args, fitted.kwargs)
        if not reading.is_exact:
            raise NotRefinable("some discrete latents cannot be summed out")
        subsampled = reading.description.subsampled
        if subsampled and not takes_all_rows(reading.run, subsampled):
            raise NotRefinable("the model runs only on a minibatch")
        names = reading.description.names_of("param") + reading.description.names_of("mutable")
        run = reading.run.but(fixed={name: fitted.params[name] for name in names})
        reading = dataclasses.replace(reading, run=run).with_turns(fitted.params)
        if not isinstance(guide, AutoMixed):
            return cls(fitted, reading, _stock_map(guide, fitted.params, reading), lambda e: e)
        transform = NoiseTransform(reading.gaussian, fitted.params)
        if (moved := transform.transported) is None:
            affine = transform.affine
            return cls(
                fitted, reading, lambda e: (affine(e), 0 * e[0] + affine.volume), lambda e: e
            )

        # The map alone is what the fit compiled.
        def guide_noise(noise: jax.Array) -> jax.Array:
            return skewed(moved.reference.inverse(transform.affine(noise)), moved.skews[:, None])[0]

        return cls(fitted, reading, moved.transport.__call__, guide_noise)

    @property
    def size(self) -> int:
        return self.reading.gaussian.size

    @property
    def entries(self) -> dict[str, np.ndarray]:
        """Where each site lies among the flat latents."""
        return {name: at.ravel() for name, at in numbered(self.reading.gaussian.shapes).items()}

    @property
    def work(self) -> float:
        """About how many values one gradient touches."""
        fitted = self.fitted
        data = sum(a.size for a in named_arrays(fitted.model, fitted.args, fitted.kwargs).values())
        of_the_map = sum(np.size(v) for n, v in fitted.params.items() if is_transport_name(n))
        return self.reading.values_on_all_rows + (data + of_the_map) / 16

    def dynamics(self) -> Dynamics:
        density = self.reading.log_density_terms
        return Dynamics.of(self.fitted.call, density, self.to_latents, self.size)

    def stage_maps(self) -> Staged:
        """From lanes of the map's input: their latents, and `guide_noise` of them."""
        lanes = jax.ShapeDtypeStruct((self.size, LANES), jnp.result_type(float))
        return stage(lambda w: (self.to_latents(w)[0], self.guide_noise(w)), lanes)

    def completer(self, count: int) -> Callable[[np.ndarray, np.ndarray], Iterator[dict]]:
        """From seeds and flat latents to all the latents' values, the discrete ones drawn."""
        fitted, reading = self.fitted, self.reading
        run = reading.run.but(rows=reading.description.all_rows)

        def guide(free: dict) -> dict:
            plates = AutoMixed(fitted.model).plates(reading, (), {})
            return reading.declare(free, plates, run)

        def complete(seed: jax.Array, flat: jax.Array) -> dict[str, Any]:
            free = split(flat, reading.gaussian.shapes)
            bound = fitted.bind(lambda *_, **__: guide(free), keys_of(seed, 1)[0])
            return guided_values(handlers.trace(bound).get_trace())

        return Batched(fitted.call, complete, count, SEED, np.zeros(self.size))


def _stock_map(guide: AutoGuide, params: dict, reading: Reading) -> Map:
    gaussian, maps, covered = reading.gaussian, [], set()
    for part in parts_of(guide):
        try:
            if isinstance(part, AutoNormal):
                maps += [_normal_map(block, params) for block in blocks_of(part, params)]
            elif isinstance(part, AutoContinuous):
                maps.append(_continuous_map(part, params))
            else:
                raise NotImplementedError
        except (NotImplementedError, AssertionError, TypeError):
            raise NotRefinable(f"{type(part).__name__} has no density of its own") from None
    covered = {name for names, _ in maps for name in names}
    if missing := gaussian.shapes.keys() - covered:
        raise NotRefinable(f"no autoguide draws {', '.join(sorted(missing))}")

    def one(noise: jax.Array) -> tuple[jax.Array, jax.Array]:
        own, volume = split(noise, gaussian.shapes), jnp.zeros(())
        values: dict[str, jax.Array] = {}
        for names, part in maps:
            found, change = part(jnp.concatenate([own[name].ravel() for name in names]))
            values, volume = values | found, volume + change
        return gaussian.flatten(values), volume

    return jax.vmap(one, 1, (1, 0))


def _normal_map(block: Any, params: dict) -> tuple[list[str], Callable]:
    (name,), loc, scale = block.entries, params[block.loc], params[block.scale]
    return [name], lambda e: ({name: jnp.ravel(loc) + jnp.ravel(scale) * e}, jnp.log(scale).sum())


def _continuous_map(guide: AutoContinuous, params: dict) -> tuple[list[str], Callable]:
    transform, unpack = guide.get_transform(params), latent_unpacker(guide)

    def apply(noise: jax.Array) -> tuple[dict, jax.Array]:
        flat, kept = transform.call_with_intermediates(noise)
        return unpack(flat), transform.log_abs_det_jacobian(noise, flat, kept).sum()

    return [*unpack(np.zeros(guide.latent_dim))], apply
