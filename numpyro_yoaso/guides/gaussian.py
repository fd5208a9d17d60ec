"""The Gaussian over the continuous latents: full rank where that is affordable."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import scipy.linalg
from numpyro.distributions import biject_to, constraints
from numpyro.distributions.util import periodic_repeat

from numpyro_yoaso.core.layout import Packing, Params, namespace
from numpyro_yoaso.density.description import Description, Frame, Site
from numpyro_yoaso.density.sites import Trace
from numpyro_yoaso.laplace.transport import Table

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


# Gives the plate of a frame, or None to leave it out.
Plates = Callable[[Frame], Any]


def within_plates(site: Site, plates: Plates) -> contextlib.ExitStack:
    stack = contextlib.ExitStack()
    for plate in filter(None, map(plates, site.frames)):
        stack.enter_context(plate)
    return stack


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Gaussian:
    """The `joint` sites share one covariance matrix, and those `apart` are mean-field.

    All values here are unconstrained.
    """

    joint: Packing
    apart: Packing
    prefix: str

    @classmethod
    def of(cls, description: Description, prefix: str, max_full_rank: int) -> Gaussian:
        """The smallest global sites are joint, up to `max_full_rank` latents."""
        sites = description.of_kind("continuous")
        sizes = {n: math.prod(site.free_shape) for n, site in sites.items() if not site.is_local}
        shared = sorted(sizes, key=sizes.__getitem__)
        totals = np.cumsum([sizes[name] for name in shared])
        chosen = {n for n, total in zip(shared, totals, strict=True) if total <= max_full_rank}
        chosen = chosen if any(sizes[name] for name in chosen) else set()
        shapes = {name: site.on_all_rows(site.free_shape) for name, site in sites.items()}
        joint = {name: shape for name, shape in shapes.items() if name in chosen}
        apart = {name: shape for name, shape in shapes.items() if name not in chosen}
        return cls(Packing.of(joint), Packing.of(apart), prefix)

    @functools.cached_property
    def packing(self) -> Packing:
        """That of all the latents: the joint ones first."""
        return Packing(self.joint.items + self.apart.items)

    @functools.cached_property
    def blocks(self) -> list[Block]:
        prefix = self.prefix
        joint = Block(f"{prefix}_loc", f"{prefix}_scale_tril", True, self.joint.entries)
        return [joint] * bool(self.joint.size) + [
            Block(
                f"{item[0]}_{prefix}_loc",
                f"{item[0]}_{prefix}_scale",
                False,
                Packing((item,)).entries,
            )
            for item in self.apart.items
        ]

    @functools.cached_property
    def locations(self) -> Packing:
        """The latents again, by the name of their block's location."""
        shapes = [(self.joint.size,)] * bool(self.joint.size) + [*self.apart.shapes.values()]
        return Packing(tuple(zip((block.loc for block in self.blocks), shapes, strict=True)))

    def fits(self, params: Params) -> bool:
        return all(n in params and np.shape(params[n]) == s for n, s in self.locations.items)

    def sample(
        self,
        sites: Mapping[str, Site],
        plates: Plates,
        init_scale: float,
        find_start: Callable[[jax.Array], Trace],
    ) -> dict[str, jax.Array]:
        """A draw. `find_start` takes a key, and is called only if a location has no value yet."""
        values: dict[str, jax.Array] = {}
        found: dict[str, jax.Array] = {}

        def start(block: Block, key: jax.Array) -> jax.Array:
            found.update(found or unconstrained(find_start(key), sites))
            own = jnp.concatenate([found[name].ravel() for name in block.entries])
            return own.reshape(self.locations.shapes[block.loc])

        for block in self.blocks:
            shape, first = self.locations.shapes[block.loc], functools.partial(start, block)
            if block.is_full_rank:
                loc = numpyro.param(block.loc, first)
                scale_tril = numpyro.param(
                    block.scale,
                    lambda _, size=shape[0]: jnp.asarray(init_scale * np.eye(size), float),
                    constraint=constraints.lower_cholesky,
                )
                joint = dist.MultivariateNormal(loc, scale_tril=scale_tril, validate_args=False)
                drawn = numpyro.sample(f"_{self.prefix}_latent", joint, infer=AUXILIARY)
                values |= self.joint.split(drawn)
                continue
            (name,) = block.entries
            event_dim = sites[name].free_event_dim
            with within_plates(sites[name], plates):
                loc = numpyro.param(block.loc, first, event_dim=event_dim)
                scale = numpyro.param(
                    block.scale,
                    lambda _, shape=shape: jnp.full(shape, init_scale, float),
                    constraint=constraints.positive,
                    event_dim=event_dim,
                )
                normal = dist.Normal(loc, scale).to_event(event_dim)
                values[name] = numpyro.sample(f"_{name}_latent", normal, infer=AUXILIARY)
        return values

    def affine(self, params: Params) -> Affine:
        scales = [params[str(block.scale)] for block in self.blocks]
        tril = scales.pop(0) if self.joint.size else np.zeros((0, 0))
        apart = self.apart.join(dict(zip(self.apart.shapes, scales, strict=True)))
        loc = self.locations.join({name: params[name] for name in self.locations.shapes})
        return Affine(loc, tril.astype(loc.dtype), apart.astype(loc.dtype))

    def params_of(self, affine: Affine) -> Params:
        names = [str(block.scale) for block in self.blocks]
        scales = [affine.tril] * bool(self.joint.size) + [*self.apart.split(affine.scale).values()]
        return self.locations.split(affine.loc) | dict(zip(names, scales, strict=True))


def unconstrained(trace: Trace, sites: Mapping[str, Site]) -> dict[str, jax.Array]:
    """The values of these continuous latents in a trace, repeated along subsampled plates."""
    values = {}
    for name, site in sites.items():
        value = biject_to(trace[name]["fn"].support).inv(trace[name]["value"])
        for frame in site.frames:
            value = periodic_repeat(value, frame.size, frame.dim - site.free_event_dim)
        values[name] = jnp.asarray(value, float)
    return values


class Affine(NamedTuple):
    """A `Gaussian` as a map from rows of noise, in NumPy or in JAX."""

    loc: Table
    tril: Table  # for the joint sites
    scale: Table  # for the others

    def __call__(self, noise: Table) -> Table:
        xp = namespace(noise, self.loc)
        joint, apart = xp.split(noise, [len(self.tril)], 1)
        return self.loc + xp.concatenate([joint @ self.tril.T, self.scale * apart], 1)

    def inverse(self, values: Table) -> Table:
        xp = namespace(values, self.loc)
        joint, apart = xp.split(values - self.loc, [len(self.tril)], 1)
        if len(self.tril):
            solve = (jax.scipy if xp is jnp else scipy).linalg.solve_triangular
            joint = solve(self.tril, joint.T, lower=True, check_finite=False).T
        return xp.concatenate([joint, apart / self.scale], 1)

    @property
    def sds(self) -> Table:
        xp = namespace(self.loc)
        return xp.concatenate([xp.linalg.norm(self.tril, axis=1), self.scale])

    @property
    def volume(self) -> Table:
        xp = namespace(self.loc)
        return xp.log(self.tril.diagonal()).sum() + xp.log(self.scale).sum()

    def after(self, shift: Table, stretch: Table) -> Affine:
        """The map of noise that is first stretched and shifted."""
        joint, apart = stretch[: len(self.tril)], stretch[len(self.tril) :]
        return Affine(self(shift[None])[0], self.tril * joint, self.scale * apart)
