"""New outcomes have their distribution's moments, whoever draws them."""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from pytest import approx

from numpyro_yoaso.core import keys
from numpyro_yoaso.density.replicas import replicate

COUNT = 40_000


@pytest.mark.parametrize(
    ("make", "mean", "variance"),
    [
        (lambda: dist.ZeroInflatedPoisson(0.25, 4.0), 3, 6),
        (lambda: dist.ZeroInflatedNegativeBinomial2(4.0, 2.0, gate=0.25), 3, 12),
        (lambda: dist.ZeroInflatedDistribution(dist.Poisson(4.0), gate_logits=0.0), 2, 6),
        (lambda: dist.BetaBinomial(2.0, 3.0, 10), 4, 6),
        (lambda: dist.BetaProportion(0.25, 4.0), 0.25, 0.0375),
        (lambda: dist.Chi2(3.0), 3, 6),
    ],
)
def test_moments(make, mean, variance):
    def model():
        with numpyro.plate("rows", COUNT):
            numpyro.sample("y", make(), obs=np.ones(COUNT, int))

    site, key = numpyro.handlers.trace(model).get_trace()["y"], keys.seed_of(jax.random.key(0))
    draws = np.asarray(replicate(site, keys.point_key(key, 0, "iid")))
    assert [draws.mean(), draws.var()] == approx([mean, variance], rel=0.04)
