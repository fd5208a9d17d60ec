"""The Gaussian over the continuous latents: full rank where that is affordable."""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.distributions import biject_to, constraints
from numpyro.distributions.util import periodic_repeat

from numpyro_yoaso.density.description import Site

AUXILIARY = {"is_auxiliary": True}


class Block(NamedTuple):
    """The `param` sites of one Gaussian in a guide.

    Attributes:
        loc: The name of its location.
        scale: That of its standard deviations or its Cholesky factor; None if it has neither.
        is_full_rank: Which of the two.
        entries: Where each latent lies in `loc`, in the shape of its unconstrained value.
    """

    loc: str
    scale: str | None
    is_full_rank: bool
    entries: dict[str, np.ndarray]


def within_plates(site: Site, plates: dict[str, Any]) -> contextlib.ExitStack:
    stack = contextlib.ExitStack()
    for frame in site.frames:
        stack.enter_context(plates[frame.name])
    return stack


def numbered(shapes: dict[str, tuple[int, ...]]) -> dict[str, np.ndarray]:
    """The positions of named arrays that lie end to end in a vector."""
    ends = np.cumsum([math.prod(shape) for shape in shapes.values()], dtype=int)
    return {
        name: np.arange(end - math.prod(shape), end).reshape(shape)
        for (name, shape), end in zip(shapes.items(), ends, strict=True)
    }


def split(vector: Any, shapes: dict[str, tuple[int, ...]]) -> dict[str, Any]:
    """Those arrays, from the last axis of `vector`."""
    ends = np.cumsum([math.prod(shape) for shape in shapes.values()], dtype=int)
    return {
        name: vector[..., end - math.prod(shape) : end].reshape(vector.shape[:-1] + shape)
        for (name, shape), end in zip(shapes.items(), ends, strict=True)
    }


class Gaussian:
    """The smallest global sites, up to `max_full_rank` latents, share one covariance matrix.

    The others are mean-field. All values here are unconstrained. A flat vector holds the sites in
    the order of `shapes`: the joint ones first.
    """

    def __init__(
        self, sites: dict[str, Site], prefix: str, init_scale: float, max_full_rank: int
    ) -> None:
        self.sites, self.prefix, self.init_scale = sites, prefix, init_scale
        sizes = {n: math.prod(site.free_shape) for n, site in sites.items() if not site.is_local}
        shared = sorted(sizes, key=sizes.__getitem__)
        totals = np.cumsum([sizes[name] for name in shared])
        chosen = {n for n, total in zip(shared, totals, strict=True) if total <= max_full_rank}
        self.joint = {name: site.full_shape for name, site in sites.items() if name in chosen}
        self.apart = {name: site.full_shape for name, site in sites.items() if name not in chosen}
        self.shapes = self.joint | self.apart
        self.size = sum(map(math.prod, self.shapes.values()))

    @functools.cached_property
    def blocks(self) -> list[Block]:
        prefix = self.prefix
        joint = Block(f"{prefix}_loc", f"{prefix}_scale_tril", True, numbered(self.joint))
        return [joint] * bool(self.joint) + [
            Block(f"{name}_{prefix}_loc", f"{name}_{prefix}_scale", False, numbered({name: shape}))
            for name, shape in self.apart.items()
        ]

    @property
    def loc_shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of each block's location."""
        joint = (sum(map(math.prod, self.joint.values())),)
        shapes = [joint] * bool(self.joint) + [*self.apart.values()]
        return {block.loc: shape for block, shape in zip(self.blocks, shapes, strict=True)}

    def fits(self, params: dict[str, Any]) -> bool:
        return all(n in params and np.shape(params[n]) == s for n, s in self.loc_shapes.items())

    def flatten(self, values: dict[str, Any]) -> jax.Array:
        return jnp.concatenate([jnp.ravel(values[name]) for name in self.shapes] or [jnp.zeros(0)])

    def start_from(self, trace: dict) -> dict[str, jax.Array]:
        """The unconstrained values in a trace, repeated along subsampled plates."""
        values = {}
        for name, site in self.sites.items():
            value = biject_to(trace[name]["fn"].support).inv(trace[name]["value"])
            for frame in site.frames:
                value = periodic_repeat(value, frame.size, frame.dim - site.free_event_dim)
            values[name] = jnp.asarray(value, float)
        return values

    def sample(self, plates: dict, find_start: Callable[[jax.Array], dict]) -> dict[str, jax.Array]:
        """A draw. `find_start` takes a key, and is called only if a location has no value yet."""
        values: dict[str, jax.Array] = {}
        found: list[dict] = []

        def start(names: Any, key: jax.Array) -> list[jax.Array]:
            found.extend([] if found else [self.start_from(find_start(key))])
            return [found[0][name] for name in names]

        for block in self.blocks:
            shape = self.loc_shapes[block.loc]
            if block.is_full_rank:
                loc = numpyro.param(
                    block.loc,
                    lambda key: jnp.concatenate([*map(jnp.ravel, start(self.joint, key))]),
                )
                scale_tril = numpyro.param(
                    block.scale,
                    lambda _, size=shape[0]: jnp.asarray(self.init_scale * np.eye(size), float),
                    constraint=constraints.lower_cholesky,
                )
                joint = dist.MultivariateNormal(loc, scale_tril=scale_tril, validate_args=False)
                drawn = numpyro.sample(f"_{self.prefix}_latent", joint, infer=AUXILIARY)
                values |= split(drawn, self.joint)
                continue
            (name,) = block.entries
            event_dim = self.sites[name].free_event_dim
            with within_plates(self.sites[name], plates):
                loc = numpyro.param(
                    block.loc, lambda key, name=name: start([name], key)[0], event_dim=event_dim
                )
                scale = numpyro.param(
                    block.scale,
                    lambda _, shape=shape: jnp.full(shape, self.init_scale, float),
                    constraint=constraints.positive,
                    event_dim=event_dim,
                )
                normal = dist.Normal(loc, scale).to_event(event_dim)
                values[name] = numpyro.sample(f"_{name}_latent", normal, infer=AUXILIARY)
        return values

    def mean(self, params: dict[str, Any]) -> jax.Array:
        return jnp.concatenate([jnp.ravel(params[b.loc]) for b in self.blocks] or [jnp.zeros(0)])

    def sds(self, params: dict[str, Any]) -> jax.Array:
        scales = [(params[block.scale], block.is_full_rank) for block in self.blocks]  # type: ignore[index]
        sds = [jnp.linalg.norm(s, axis=-1) if is_tril else jnp.ravel(s) for s, is_tril in scales]
        return jnp.concatenate(sds or [jnp.zeros(0)])

    def affine(self, params: dict[str, Any]) -> "Affine":
        scales = [params[block.scale] for block in self.blocks]  # type: ignore[index]
        tril = scales.pop(0) if self.joint else jnp.zeros((0, 0))
        apart = jnp.concatenate([*map(jnp.ravel, scales)] or [jnp.zeros(0)])
        return Affine(self.mean(params), jnp.asarray(tril), apart)

    def params_of(self, affine: "Affine") -> dict[str, Any]:
        names = [str(block.scale) for block in self.blocks]
        scales = [affine.tril] * bool(self.joint) + [*split(affine.scale, self.apart).values()]
        return split(affine.loc, self.loc_shapes) | dict(zip(names, scales, strict=True))


class Affine(NamedTuple):
    """A `Gaussian` as a map from noise. Draws lie along the last axis."""

    loc: Any
    tril: Any  # for the joint sites
    scale: Any  # for the others

    def __call__(self, noise: jax.Array) -> jax.Array:
        joint, apart = jnp.split(noise, [len(self.tril)])
        return self.loc[:, None] + jnp.concatenate([self.tril @ joint, self.scale[:, None] * apart])

    def inverse(self, values: jax.Array) -> jax.Array:
        joint, apart = jnp.split(values - self.loc[:, None], [len(self.tril)])
        joint = jax.scipy.linalg.solve_triangular(self.tril, joint, lower=True)
        return jnp.concatenate([joint, apart / self.scale[:, None]])

    @property
    def volume(self) -> jax.Array:
        return jnp.log(jnp.diag(self.tril)).sum() + jnp.log(self.scale).sum()

    def after(self, shift: jax.Array, stretch: jax.Array) -> "Affine":
        """The map of noise that is first stretched and shifted."""
        joint, apart = jnp.split(stretch, [len(self.tril)])
        return Affine(self(shift[:, None])[:, 0], self.tril * joint, self.scale * apart)
