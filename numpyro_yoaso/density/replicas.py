"""New data from the distribution of an observed site."""

import copy
import functools
import warnings
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro.distributions.batch_util import promote_batch_shape
from numpyro.distributions.discrete import ZeroInflatedLogits, ZeroInflatedProbs

from numpyro_yoaso.core import keys
from numpyro_yoaso.core.compat import Message, is_stacked
from numpyro_yoaso.core.layout import Shape
from numpyro_yoaso.density.sites import WRAPPERS, base_distribution, batch_shape

Sampler = Callable[..., np.ndarray]


def _gamma_poisson(rng: np.random.Generator, shape: np.ndarray, rate: np.ndarray) -> np.ndarray:
    return _poisson(rng, rng.gamma(shape) / rate)


def _poisson(rng: np.random.Generator, rate: np.ndarray) -> np.ndarray:
    return rng.poisson(np.minimum(rate, 2e9))


_GAMMA_POISSON = (
    dist.GammaPoisson,
    dist.NegativeBinomial2,
    dist.NegativeBinomialLogits,
    dist.NegativeBinomialProbs,
)
# On a CPU, JAX's rejection samplers take a second to compile and microseconds for each value.
_ON_THE_HOST: dict[type, tuple[tuple[str, ...], Sampler]] = {
    dist.Poisson: (("rate",), _poisson),
    **dict.fromkeys(
        (dist.Gamma, dist.Chi2),
        (("concentration", "rate"), lambda rng, shape, rate: rng.gamma(shape) / rate),
    ),
    **dict.fromkeys(
        (dist.Beta, dist.BetaProportion),
        (("concentration1", "concentration0"), np.random.Generator.beta),
    ),
    dist.BetaBinomial: (
        ("concentration1", "concentration0", "total_count"),
        lambda rng, a, b, count: rng.binomial(count.astype(int), rng.beta(a, b)),
    ),
    dist.StudentT: (
        ("df", "loc", "scale"),
        lambda rng, df, loc, scale: loc + scale * rng.standard_t(df),
    ),
    **dict.fromkeys(_GAMMA_POISSON, (("concentration", "rate"), _gamma_poisson)),
    **dict.fromkeys(
        (dist.BinomialProbs, dist.BinomialLogits),
        (
            ("total_count", "probs"),
            lambda rng, count, probs: rng.binomial(count.astype(int), probs),
        ),
    ),
}
_ZERO_INFLATED = ZeroInflatedProbs, ZeroInflatedLogits, dist.ZeroInflatedPoisson
# These take any kind of key, and ours are quicker to compile.
_BY_INVERSE_CDF = (
    dist.BernoulliLogits,
    dist.BernoulliProbs,
    dist.CategoricalLogits,
    dist.CategoricalProbs,
)


def replicate(site: Message, key: jax.Array) -> jax.Array:
    fn = _restacked(site["fn"]) if is_stacked(site) else site["fn"]
    return _draw(fn, batch_shape(site), key)


def _draw(fn: dist.Distribution, shape: Shape, key: jax.Array) -> jax.Array:
    if type(base := base_distribution(fn)) in _ZERO_INFLATED:
        gate_key, key = jax.random.split(key)
        values = _draw(base.base_dist, shape + fn.event_shape, key)
        return jnp.where(jax.random.uniform(gate_key, values.shape) < base.gate, 0, values)
    is_count = getattr(base.support, "is_discrete", True)
    if type(base) in _ON_THE_HOST and jax.default_backend() == "cpu":
        like = jax.ShapeDtypeStruct(
            shape + fn.event_shape, jnp.result_type(int if is_count else float)
        )
        parameters = [
            jnp.broadcast_to(getattr(base, n), like.shape) for n in _ON_THE_HOST[type(base)][0]
        ]
        words = jax.random.key_data(key)
        return jax.pure_callback(
            _sampler(*_ON_THE_HOST[type(base)], like.dtype),
            like,
            words,
            *parameters,
            vmap_method="broadcast_all",
        )
    needs_threefry = is_count and not isinstance(base, _BY_INVERSE_CDF)
    return fn.expand(shape).sample(keys.ordinary_key(key) if needs_threefry else key)


def warn_of_unsampled(reasons: Mapping[str, str]) -> None:
    for name, reason in reasons.items():
        warnings.warn(
            f"Site {name!r} is left out of the predictive draws, as NumPyro cannot draw from its "
            f"distribution: {reason}",
            stacklevel=4,
        )


@functools.cache
def _sampler(names: tuple[str, ...], sample: Sampler, dtype: np.dtype) -> Sampler:
    """Cached, so that two traces are equal."""

    def each_draw(words: np.ndarray, *arrays: np.ndarray) -> np.ndarray:
        words, parameters = np.asarray(words), np.array(arrays, float)
        is_valid = np.isfinite(parameters).all(0)
        for name, values in zip(names, parameters, strict=True):
            is_valid &= name == "loc" or (values >= 0 if dtype.kind == "i" else values > 0)
        parameters, draws = np.where(is_valid, parameters, 1), np.empty(is_valid.shape, dtype)
        for at in np.ndindex(words.shape[:-1]):
            draws[at] = sample(np.random.default_rng(words[at]), *parameters[:, *at, ...])
        # As JAX does, for a row whose parameters are not valid.
        return np.where(is_valid, draws, -1 if dtype.kind == "i" else np.nan).astype(dtype)

    return each_draw


def _restacked(fn: dist.Distribution) -> dist.Distribution:
    """A `scan` stacks a distribution's arrays, but leaves those inside it their old batch shape."""
    fn = copy.copy(fn)
    for name, inner in vars(fn).items():
        if isinstance(inner, dist.Distribution):
            inner = _restacked(inner)
            setattr(fn, name, inner if isinstance(fn, WRAPPERS) else promote_batch_shape(inner))
    return fn
