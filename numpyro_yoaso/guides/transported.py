"""The transport map among the default guide's parameters."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpyro
from numpyro.distributions import constraints
from numpyro.distributions.transforms import Transform

from numpyro_yoaso.guides.gaussian import Affine, Gaussian
from numpyro_yoaso.laplace.transport import Transport, skewed

_FIELDS = (*Affine._fields, *Transport._fields, "skews")


def is_transport_name(name: str) -> bool:
    return name.endswith(tuple(f"_transport_{field}" for field in (*_FIELDS, "turn")))


class Transported(NamedTuple):
    """Takes the guide's Gaussian draw to the latents. Without it they are that draw itself.

    Attributes:
        reference: A Gaussian with about the latents' own moments. A draw is standardized by it,
            so the guide's locations and scales stay in the latents' units.
        transport: The map from there.
        skews: How much each entry is bent on the way between the two.
        turns: In a kernel's state, those of the guide's `Reading`.
    """

    reference: Affine
    transport: Transport
    skews: Any
    turns: Any = None

    @classmethod
    def among(cls, params: dict, prefix: str, declare: bool = False) -> "Transported | None":
        """Read it from `params`. If declared, an optimizer carries it along without moving it."""
        names = [f"{prefix}_transport_{field}" for field in _FIELDS]
        if not any(name in params for name in names):
            return None
        if missing := [name for name in names if name not in params]:
            raise ValueError(f"params lacks {missing}. Pass all of result.params.")
        arrays = [numpyro.param(n, params[n]) if declare else params[n] for n in names]
        arrays = [jax.lax.stop_gradient(jnp.asarray(array)) for array in arrays]
        return cls(Affine(*arrays[:3]), Transport(*arrays[3:-1]), arrays[-1])

    def params(self, prefix: str) -> dict[str, Any]:
        arrays = zip(_FIELDS, (*self.reference, *self.transport, self.skews), strict=True)
        turns = {f"{name}_{prefix}_transport_turn": v for name, v in (self.turns or {}).items()}
        return {f"{prefix}_transport_{field}": array for field, array in arrays} | turns

    def __call__(self, draws: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The latents and the log determinant. Draws lie along the last axis."""
        noise, bend = skewed(self.reference.inverse(draws), self.skews[:, None])
        latents, volume = self.transport(noise)
        return latents, volume + bend.sum(0) - self.reference.volume


class NoiseTransform(Transform):
    """The whole of the guide's continuous part, as a NumPyro transform of standard normal noise."""

    domain = codomain = constraints.real_vector

    def __init__(self, gaussian: Gaussian, params: dict) -> None:
        self.affine = gaussian.affine(params)
        self.transported = Transported.among(params, gaussian.prefix)

    def _map(self, noise: jax.Array) -> tuple[jax.Array, jax.Array]:
        flat = self.affine(jnp.reshape(noise, (-1, noise.shape[-1])).T)
        flat, volume = self.transported(flat) if self.transported else (flat, 0 * flat[0])
        return flat.T.reshape(noise.shape), (volume + self.affine.volume).reshape(noise.shape[:-1])

    def __call__(self, x: jax.Array) -> jax.Array:
        return self._map(x)[0]

    def log_abs_det_jacobian(self, x: jax.Array, y: Any, intermediates: Any = None) -> jax.Array:
        return self._map(x)[1]

    def tree_flatten(self) -> tuple[tuple, tuple]:
        return (self.affine, self.transported), (("affine", "transported"), {})
