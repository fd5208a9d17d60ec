"""The models of the files here, which commit b65210c wrote from `YOASOVI(model).fit(key, *ARGS)`.

`*.npz` hold `result.params`, with the means and sds of 4,000 of its draws. `*.nc` are exports.
"""

import numpy as np
import numpyro
import numpyro.distributions as dist

GROUP = np.arange(420) % 140
Y = np.sin(GROUP) + 2 + np.cos(np.arange(420) ** 2) / 2
ARGS = GROUP, Y


def hierarchy(group, y=None):
    mean = numpyro.sample("mean", dist.Normal(0, 5))
    spread = numpyro.sample("spread", dist.HalfNormal(2))
    with numpyro.plate("groups", 140):
        level = numpyro.sample("level", dist.Normal(mean, spread))
    with numpyro.plate("rows", len(group)):
        numpyro.sample("y", dist.Normal(level[group], 0.5), obs=y)


def with_a_parameter(group, y=None):
    noise = numpyro.param("noise", 1.0, constraint=dist.constraints.positive)
    mean = numpyro.sample("mean", dist.Normal(0, 5))
    with numpyro.plate("rows", len(group)):
        numpyro.sample("y", dist.Normal(mean, noise), obs=y)
