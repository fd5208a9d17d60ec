"""The transport map among the default guide's parameters."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from numpyro.distributions import biject_to, constraints
from numpyro.distributions.transforms import Transform

from numpyro_yoaso.core.layout import Params
from numpyro_yoaso.guides.gaussian import Affine, Gaussian
from numpyro_yoaso.laplace.curves import skewed
from numpyro_yoaso.laplace.search import Record
from numpyro_yoaso.laplace.transport import Table, Transport

_FIELDS = (*Affine._fields, *Transport._fields, "skews")


class Transported(NamedTuple):
    """Takes the guide's Gaussian draw to the latents. Without it they are that draw itself.

    Attributes:
        reference: A Gaussian with about the latents' own moments. A draw is standardized by it,
            so the guide's locations and scales stay in the latents' units.
        transport: The map from there.
        skews: How much each entry is bent on the way between the two.
    """

    reference: Affine
    transport: Transport
    skews: Table

    @classmethod
    def among(cls, params: Params, prefix: str) -> Transported | None:
        names = {field: f"{prefix}_transport_{field}" for field in _FIELDS}
        if not any(name in params for name in names.values()):
            return None
        found = Transport._field_defaults | {f: params[n] for f, n in names.items() if n in params}
        if missing := [name for field, name in names.items() if field not in found]:
            raise ValueError(f"params lacks {missing}. Pass all of result.params.")
        arrays = [found[field] for field in _FIELDS]
        return cls(Affine(*arrays[:3]), Transport(*arrays[3:-1]), arrays[-1])

    def params(self, prefix: str) -> Params:
        arrays = zip(_FIELDS, (*self.reference, *self.transport, self.skews), strict=True)
        return {f"{prefix}_transport_{field}": array for field, array in arrays}

    def __call__(self, draws: Table, transport: Callable | None = None) -> tuple[Table, Table]:
        """The latents and the log determinant of each row. The host brings its own `transport`."""
        noise, bend = skewed(self.reference.inverse(draws), self.skews)
        latents, volume, *_ = (transport or self.transport)(noise)
        return latents, volume + bend.sum(1) - self.reference.volume


def record_params(record: Record, prefix: str) -> Params:
    """With these, the other modes are known wherever the parameters go."""
    search = np.array([record.num_starts, record.is_settled, *record.gaps], float)
    return {f"{prefix}_transport_rivals": record.rivals, f"{prefix}_transport_search": search}


def record_among(params: Params, prefix: str) -> Record | None:
    if (search := params.get(f"{prefix}_transport_search")) is None:
        return None
    return Record(params[f"{prefix}_transport_rivals"], search[2:], int(search[0]), bool(search[1]))


class _Constant(constraints.Constraint):
    """One value. Its unconstrained form is empty, so no optimizer can move it, nor let it decay."""

    def __init__(self, value: Table) -> None:
        self.value = value

    def tree_flatten(self) -> tuple[tuple[object, ...], object]:
        return (self.value,), (("value",), {})


@biject_to.register(_Constant)
class _ToConstant(Transform):
    def __init__(self, constraint: _Constant) -> None:
        self.value = constraint.value

    def __call__(self, _: jax.Array) -> jax.Array:
        return self.value

    def _inverse(self, _: jax.Array) -> jax.Array:
        return jnp.zeros(0)

    def tree_flatten(self) -> tuple[tuple[object, ...], object]:
        return (self.value,), (("value",), {})


def declare_map(params: Params, prefix: str) -> None:
    """Make any map among `params` a part of the guide's, which `SVI` then carries along."""
    for name, value in params.items():
        if (
            name.rpartition(f"{prefix}_transport_")[2] in (*_FIELDS, "turn", "rivals", "search")
            and "_transport_" in name
        ):
            numpyro.param(name, value, constraint=_Constant(jnp.asarray(value)))


class NoiseTransform(Transform):
    """The whole of the guide's continuous part, as a NumPyro transform of standard normal noise."""

    domain = codomain = constraints.real_vector

    def __init__(self, gaussian: Gaussian, params: Params) -> None:
        self.affine = gaussian.affine(params)
        self.transported = Transported.among(params, gaussian.prefix)

    def _map(self, noise: jax.Array) -> tuple[jax.Array, jax.Array]:
        flat = self.affine(jnp.reshape(noise, (-1, noise.shape[-1])))
        flat, volume = self.transported(flat) if self.transported else (flat, np.zeros(len(flat)))
        return flat.reshape(noise.shape), (volume + self.affine.volume).reshape(noise.shape[:-1])

    def __call__(self, x: jax.Array) -> jax.Array:
        return self._map(x)[0]

    def log_abs_det_jacobian(
        self, x: jax.Array, y: jax.Array, intermediates: None = None
    ) -> jax.Array:
        return self._map(x)[1]

    def tree_flatten(self) -> tuple[tuple[object, ...], object]:
        return (self.affine, self.transported), (("affine", "transported"), {})
