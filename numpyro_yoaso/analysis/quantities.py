"""What a model makes of each draw: its sites' values, their likelihood, and new data."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping

import jax
import numpy as np

from numpyro_yoaso.analysis.batches import each_draw, seeds
from numpyro_yoaso.core import keys
from numpyro_yoaso.core.chunks import block_sums
from numpyro_yoaso.core.layout import Shape
from numpyro_yoaso.core.staging import Compiler
from numpyro_yoaso.density.density import Arrays
from numpyro_yoaso.density.enumeration import Levels
from numpyro_yoaso.density.joint import Joint, log_likelihood

Groups = dict[str, dict[str, np.ndarray]]


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Wanted:
    """The quantities to compute.

    Attributes:
        values: The latent and deterministic sites.
        terms: By observed site, those that add up to its log likelihood.
        replicas: The observed sites to draw anew.
        priors: The latents whose log density is wanted, and the factors whose sum is.
    """

    values: tuple[str, ...]
    terms: tuple[tuple[str, tuple[str, ...]], ...]
    replicas: tuple[str, ...] = ()
    priors: tuple[str, ...] = ()


def levels_of(seed: jax.Array) -> Levels:
    numbers = iter(range(2, 2**31))

    def levels(_: str, shape: Shape) -> jax.Array:
        return jax.random.uniform(keys.point_key(keys.reseed(seed, next(numbers)), 0, "iid"), shape)

    return levels


def of_a_draw(
    joint: Joint, held: Arrays, wanted: Wanted, seed: jax.Array, inputs: Arrays
) -> dict[str, Arrays]:
    """By ArviZ's group. `lp` has terms that sum to the model's log density."""
    draw = joint.complete(inputs := held | inputs, levels_of(seed))
    found, latents = joint.density(draw.inputs, seed), joint.density.description.latents
    return {
        "posterior": {name: found["value"][name] for name in wanted.values},
        "log_likelihood": {
            n: log_likelihood(draw, found["log_prob"], own) for n, own in wanted.terms
        },
        "posterior_predictive": {name: found["replica"][name] for name in wanted.replicas},
        "log_prior": {
            n: found["log_prob"][n] if n in latents else found["log_prob"][n].sum()
            for n in wanted.priors
        },
        "sample_stats": {"lp": block_sums(joint.terms(inputs, seed, has_volume=False))},
    }


def quantities(
    call: Compiler,
    joint: Joint,
    held: Arrays,
    wanted: Wanted,
    rng_key: jax.Array,
    draws: Iterable[Mapping[str, np.ndarray]],
    count: int,
) -> Iterator[Groups]:
    """For `count` draws. Seeds go by position, so a draw that is repeated gets new predictions."""
    joint, own = joint.only("value", "replica"), seeds(rng_key, 1, np.arange(count))

    def with_seeds() -> Iterator[tuple[np.ndarray, Mapping[str, np.ndarray]]]:
        done = 0
        for inputs in draws:
            length = len(next(iter(inputs.values()), own))
            yield own[done : done + length], inputs
            if (done := done + length) >= count:
                break

    one: Callable = jax.tree_util.Partial(of_a_draw, joint, held, wanted)
    return each_draw(call, one, joint.width, with_seeds())
