"""JAX PRNG keys whose bits are the points of a set, so that any sampler draws from it unchanged.

A key is four words: two of seed, the point's index, and a mask that mirrors the point. Splitting
changes only the seed, so the keys of one set stay aligned through any model.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from jax import lax
from jax.extend.random import define_prng_impl
from jax.typing import ArrayLike
from numpyro.primitives import Messenger

from numpyro_yoaso.core import points
from numpyro_yoaso.core.compat import Message, is_transforming
from numpyro_yoaso.core.layout import namespace

_U32 = np.uint32
SEQUENCES = ("sobol", "halton")
MIRRORED_DRAWS = 8
_POINT_SETS = {
    "iid": points.independent,
    "mirrored": points.stratified,
    "sobol": points.sobol,
    "halton": points.halton,
}
_SEED_MULTIPLIERS = np.array([0x2C9277B5, 0xAC564B05, 1, 1], _U32)
_CHILD_MULTIPLIERS = np.array([0x9E3779B1, 0x7FEB352D, 0, 0], _U32)


def _fold_in(key: jax.Array, data: points.Words) -> jax.Array:
    child = points.mix(data + _U32(0x632BE5AB))
    return key * _SEED_MULTIPLIERS + child[..., None] * _CHILD_MULTIPLIERS


def _split(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    return _fold_in(key, ~np.arange(math.prod(shape), dtype=_U32).reshape(shape))


@functools.cache
def _implementation(sequence: str, count: int) -> Any:
    def random_bits(key: jax.Array, width: int, shape: tuple[int, ...]) -> jax.Array:
        size = math.prod(shape)
        if size == 0:
            return jnp.zeros(shape, f"uint{width}")
        seed = points.mix(key[:2])
        bits = _POINT_SETS[sequence](seed, key[2], count, size) ^ key[3]
        # JAX makes a uniform from the top 23 bits, and it must not be exactly 0.
        bits = jnp.maximum(bits, _U32(1 << 9)).reshape(shape)
        if width == 64:
            return (bits.astype(np.uint64) << np.uint64(32)) | points.mix(bits ^ seed[0])
        return (bits >> _U32(32 - width)).astype(f"uint{width}")

    return define_prng_impl(
        key_shape=(4,),
        seed=lambda seed: _fold_in(jnp.zeros(4, _U32), seed.astype(_U32)),
        split=jax.jit(_split, static_argnums=1),
        fold_in=lambda key, data: _fold_in(key, jnp.asarray(data, _U32)),
        random_bits=jax.jit(random_bits, static_argnums=(1, 2)),
        name=f"yoaso_{sequence}_{count}",
        tag="yoaso",
    )


def seed_of(rng_key: jax.Array) -> jax.Array:
    """Two seed words from an ordinary key, typed or not, however many words it has."""
    words: Any = (
        jax.random.key_data(rng_key) if is_transforming() else np.array(words_of(rng_key), _U32)
    )
    if words.shape[-1] == 1:
        return namespace(words).concatenate([words, ~words * _CHILD_MULTIPLIERS[0]], -1)
    seed = words[..., -2:]
    for i in range(words.shape[-1] - 2):
        seed = points.mix(seed ^ words[..., i, None])
    return seed


def words_of(rng_key: jax.Array | np.ndarray) -> list[int]:
    """The numbers in a key of either kind, to seed NumPy with."""
    is_typed = jax.dtypes.issubdtype(rng_key.dtype, jax.dtypes.prng_key)
    return np.asarray(jax.random.key_data(rng_key) if is_typed else rng_key).tolist()


def reseed(seed: jax.Array, number: ArrayLike) -> jax.Array:
    """The seed of an independent point set."""
    salt = jnp.asarray(number).astype(_U32) + _U32(1)
    return points.mix(seed + points.mix(seed[::-1] ^ salt * _CHILD_MULTIPLIERS[:2]))


def advance(rng_key: jax.Array, number: ArrayLike) -> jax.Array:
    """Another ordinary key of the same kind, by a cheap hash."""
    words = jax.random.key_data(rng_key)
    words = jnp.concatenate([words[:-2], reseed(seed_of(rng_key), number)])[: len(words)]
    if rng_key.dtype == _U32:
        return words
    return jax.random.wrap_key_data(words, impl=jax.random.key_impl(rng_key))


def point_key(seed: jax.Array, index: ArrayLike, sequence: str, count: int = 1) -> jax.Array:
    """The key for point `index` of the `count` that `seed` scrambles.

    In the `"mirrored"` sequence each odd point reflects the one before it.
    """
    index = jnp.asarray(index).astype(_U32)
    mirror = jnp.zeros_like(index)
    if sequence == "mirrored":
        index, mirror = index >> _U32(1), _U32(0) - (index & _U32(1))
    words = jnp.concatenate([seed, jnp.stack([index, mirror])])
    return jax.random.wrap_key_data(words, impl=_implementation(sequence, count))


def constant_key() -> jax.Array:
    """A key for a run whose random numbers do not matter. It needs no hashing to make."""
    return jax.random.wrap_key_data(jnp.zeros(2, _U32), impl="threefry2x32")


def point_keys(seed: jax.Array, sequence: str, count: int) -> jax.Array:
    """The keys of all `count` points of one set."""
    return jax.vmap(lambda index: point_key(seed, index, sequence, count))(lax.iota(_U32, count))


def is_point_key(key: jax.Array | None) -> bool:
    """Whether `key` came from this module."""
    return key is not None and str(key.dtype) == "key<yoaso>"


def _own_seed(key: jax.Array) -> jax.Array:
    words = jax.random.key_data(key)
    return reseed(words[:2], words[2])


def ordinary_key(key: jax.Array) -> jax.Array:
    """A Threefry key, independent between points and shared by a mirrored pair."""
    if not is_point_key(key):
        return key
    return jax.random.wrap_key_data(_own_seed(key), impl="threefry2x32")


def _stratified_subsample(
    stock: Callable[..., jax.Array], size: int, batch: int, *, rng_key: jax.Array
) -> jax.Array:
    """One row from each of `batch` stretches, all rotated: every row is as likely, at O(batch)."""
    if not is_point_key(rng_key):
        return stock(size, batch, rng_key=rng_key)
    edges = np.arange(batch + 1) * size // batch
    key = point_key(_own_seed(rng_key), 0, "iid")
    offsets = jax.random.randint(key, (batch + 1,), 0, np.append(np.diff(edges), size))
    return (offsets[:-1] + edges[:-1] + offsets[-1]) % size


class accept_point_keys(Messenger):
    """Lets any model or guide be seeded with a point key.

    `jax.random.poisson` refuses custom keys, so count distributions and the user's own calls of
    `numpyro.prng_key` get ordinary ones. A mirrored pair of draws shares its minibatch.
    """

    def __init__(self, fn: Callable, in_scan: bool = False) -> None:
        super().__init__(fn)
        self.in_scan = in_scan

    def process_message(self, msg: Message) -> None:
        if msg["type"] == "sample" and msg["value"] is None and msg["kwargs"]["rng_key"] is None:
            fn = msg["fn"]
            is_count = getattr(fn.support, "is_discrete", False)
            if is_count and not (fn.has_enumerate_support or fn.has_rsample):
                msg["kwargs"]["rng_key"] = numpyro.prng_key()
        elif msg["type"] == "plate" and msg["value"] is None and not self.in_scan:
            msg["fn"] = functools.partial(_stratified_subsample, msg["fn"])
        elif msg["type"] == "control_flow":
            msg["args"] = tuple(
                accept_point_keys(arg, in_scan=True) if callable(arg) else arg
                for arg in msg["args"]
            )

    def postprocess_message(self, msg: Message) -> None:
        if msg["type"] == "prng_key":
            msg["value"] = ordinary_key(msg["value"])
