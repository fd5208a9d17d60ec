"""The ELBO on quasi-Monte Carlo draws."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from numpyro.infer import ELBO, Trace_ELBO

from numpyro_yoaso.core import chunks, keys
from numpyro_yoaso.core.layout import Params
from numpyro_yoaso.core.options import check_choice, check_count


class QMC_ELBO(ELBO):
    """`Trace_ELBO` whose particles are a scrambled low-discrepancy set.

    It is unbiased, and works for any guide, dimension and particle count, in NumPyro's `SVI` too.
    Powers of two suit Sobol' points best. With one particle, this package's kernels walk through
    a set across steps; in `SVI` one particle is an ordinary draw.

    Args:
        num_particles: Draws in each estimate.
        sequence: `"sobol"` or `"halton"`.
    """

    is_plain_mean = True

    def __init__(self, num_particles: int = 16, *, sequence: str = "sobol") -> None:
        check_count("num_particles", num_particles)
        check_choice("sequence", sequence, keys.SEQUENCES)
        super().__init__(num_particles)
        self.sequence = sequence

    def loss_with_mutable_state(
        self,
        rng_key: jax.Array,
        param_map: Params,
        model: Callable,
        guide: Callable,
        *args: Any,
        **kwargs: Any,
    ) -> dict[str, Any]:
        def particle(key: jax.Array) -> dict[str, Any]:
            params = jax.tree.map(lambda leaf: leaf, param_map)  # mutable sites write into it
            programs = map(keys.accept_point_keys, (model, guide))
            by_site = Trace_ELBO(sum_sites=False)
            out = by_site.loss_with_mutable_state(key, params, *programs, *args, **kwargs)
            return out | {"loss": sum(jax.tree.leaves(out["loss"]), jnp.zeros(()))}

        if self.num_particles == 1:
            return particle(rng_key)
        draws = keys.point_keys(keys.seed_of(rng_key), self.sequence, self.num_particles)
        return chunks.average(chunks.map_in_chunks(particle, draws))
