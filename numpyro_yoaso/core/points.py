"""Scrambled point sets as 32-bit fractions: one point, any number of dimensions.

Each function takes two seed words and a point's index. Over the seed, every point is uniform on
the unit cube, so averages are unbiased; together, the `count` points cover it evenly.
"""

import functools
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from scipy.stats import qmc

Words = TypeVar("Words", jax.Array, np.ndarray)
_U32 = np.uint32
_SHUFFLE_BLOCK = 256
_HALTON_DIMENSIONS = 1024


def mix[Words: (jax.Array, np.ndarray)](x: Words) -> Words:
    """A bijective hash of 32-bit words (the MurmurHash3 finalizer)."""
    x = (x ^ (x >> _U32(16))) * _U32(0x85EBCA6B)
    x = (x ^ (x >> _U32(13))) * _U32(0xC2B2AE35)
    return x ^ (x >> _U32(16))


def _hashes(seed: jax.Array, size: int, stream: int | jax.Array) -> jax.Array:
    salt = jnp.asarray(stream, _U32) * _U32(0x9E3779B9)
    return mix(mix(lax.iota(_U32, size) + (seed[0] ^ salt)) ^ (seed[1] + salt))


def _reverse_bits(x: jax.Array) -> jax.Array:
    for shift, mask in (1, 0x55555555), (2, 0x33333333), (4, 0x0F0F0F0F), (8, 0x00FF00FF):
        x = ((x >> _U32(shift)) & _U32(mask)) | ((x & _U32(mask)) << _U32(shift))
    return (x >> _U32(16)) | (x << _U32(16))


def _shuffle(seed: jax.Array, index: jax.Array, count: int, stream: int | jax.Array) -> jax.Array:
    """Permute the indices, so that separate requests for bits are not correlated."""
    block = min(count, _SHUFFLE_BLOCK)
    offset = index % _U32(block)
    first = index - offset
    order = _hashes(seed, block, stream + first)
    exists = first + lax.iota(_U32, block) < _U32(count)
    return first + jnp.sum(exists & (order < order[offset]), dtype=_U32)


def _index_by_dimension(
    seed: jax.Array, index: jax.Array, count: int, size: int, period: int
) -> jax.Array:
    """A table's `period` dimensions are reused, each time in a fresh order."""
    if size <= period:
        return _shuffle(seed, index, count, 3)
    streams = _U32(3) + _U32(count) * lax.iota(_U32, -(-size // period))
    indices = jax.vmap(lambda stream: _shuffle(seed, index, count, stream))(streams)
    return jnp.repeat(indices, period)[:size]


def independent(seed: jax.Array, index: jax.Array, count: int, size: int) -> jax.Array:
    """Ordinary pseudo-random points."""
    return _hashes(seed, size, index)


def stratified(seed: jax.Array, index: jax.Array, count: int, size: int) -> jax.Array:
    """Four points, one in each quartile of the distance from 1/2, to be mirrored about 1/2."""
    order = _hashes(seed, size, 0)
    noise = mix(order + (index + _U32(1)) * _U32(0x9E3779B9))
    # An invertible affine map of the index's two bits: these give all 24 orders.
    gray = index ^ ((index >> _U32(1)) & order)
    stratum = (gray + (order >> _U32(1))) * ((order >> _U32(3)) | _U32(1)) & _U32(3)
    lower_half = (stratum << _U32(29)) | (noise >> _U32(3))
    return lower_half ^ (_U32(0) - (noise & _U32(1)))


@functools.cache
def _sobol_directions(dimensions: int, digits: int) -> np.ndarray:
    """Direction numbers with their bits reversed, one row for each digit of the index."""
    engine = qmc.Sobol(dimensions, scramble=False, bits=32)
    engine.random(1)
    rows = []
    for digit in range(digits):
        # SciPy's points come in Gray-code order: point 2^(k+1) - 1 is direction number k.
        if skip := 2 ** (digit + 1) - 1 - engine.num_generated:
            engine.fast_forward(skip)
        rows.append((engine.random(1)[0] * 2.0**32).astype(_U32))
    return _reverse_bits(np.stack(rows))  # type: ignore[arg-type, return-value]


def sobol(seed: jax.Array, index: jax.Array, count: int, size: int) -> jax.Array:
    """Sobol' points under a hash-based Owen scramble (Laine and Karras; Burley)."""
    period = min(size, qmc.Sobol.MAXDIM)
    index = _index_by_dimension(seed, index, count, size, period)
    x = jnp.zeros(size, _U32)
    for digit, row in enumerate(_sobol_directions(period, max(1, (count - 1).bit_length()))):
        x ^= ((index >> _U32(digit)) & _U32(1)) * np.resize(row, size)
    # With the bits reversed, sums and products let each digit depend only on coarser ones.
    shift = _hashes(seed, size, 1)
    x = (x + shift) * (mix(shift) | _U32(1))
    x ^= x * _U32(0x6C50B47C)
    x ^= x * _U32(0xB82F1E52)
    return _reverse_bits(x + _hashes(seed, size, 2))


@functools.cache
def _primes() -> np.ndarray:
    sieve = np.ones(8192, bool)
    for factor in range(2, 91):
        sieve[2 * factor :: factor] = False
    return np.flatnonzero(sieve)[2 : 2 + _HALTON_DIMENSIONS]


def halton(seed: jax.Array, index: jax.Array, count: int, size: int) -> jax.Array:
    """Halton points whose digits go through random affine permutations."""
    index = _index_by_dimension(seed, index, count, size, _HALTON_DIMENSIONS)
    primes = np.resize(_primes(), size)
    width, cells = np.full(size, 2**32), np.ones(size, np.int64)
    x = jnp.zeros(size, _U32)
    history = _hashes(seed, size, 1)
    while (needed := cells < max(count, 2)).any():
        base = np.where(needed, primes, 1)
        width, cells = width // base, cells * base
        radix = base.astype(_U32)
        digit, index = index % radix, index // radix
        slope = _U32(1) + mix(history) % np.maximum(radix - 1, 1)
        x += (slope * digit + history % radix) % radix * width.astype(_U32)
        history = mix(history + (digit + _U32(1)) * _U32(0x9E3779B9))
    return x + mix(history ^ _hashes(seed, size, 2)) % width.astype(_U32)
