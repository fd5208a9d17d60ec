"""The models of the files here, each written from `YOASOVI(model).fit(key, *ARGS)`.

`*.npz` hold `result.params`, with the means and sds of 4,000 of its draws. `*.nc` are exports.
Commit b65210c wrote format 1. Commit 615fe3e wrote format 2, `*_2.*`, whose parameters hold a
transport map and whose exports hold corrected draws or the model's parameters.
"""

import jax.numpy as jnp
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


def walk(group, y=None):
    spread = numpyro.sample("spread", dist.HalfNormal(2))
    moves = numpyro.sample("moves", dist.Normal().expand([140]).to_event())
    level = numpyro.deterministic("level", 2 + spread * jnp.cumsum(moves))
    with numpyro.plate("rows", len(group)):
        numpyro.sample("y", dist.Normal(level[group], 0.5), obs=y)


def field(group, y=None):
    mean = numpyro.sample("mean", dist.Normal(0, 5))
    spread = numpyro.sample("spread", dist.HalfNormal(2))
    cells = numpyro.sample("cells", dist.ImproperUniform(dist.constraints.real, (), (280,)))
    numpyro.factor("neighbours", dist.Normal(0, spread).log_prob(jnp.diff(cells)).sum())
    total = numpyro.deterministic("total", cells.sum())
    numpyro.factor("sum_to_zero", dist.Normal(0, 0.28).log_prob(total))
    with numpyro.plate("rows", len(group)):
        numpyro.sample("y", dist.Normal(mean + cells[2 * group], 0.5), obs=y)


def regression(group, y=None):
    beta = numpyro.sample("beta", dist.Normal(0, 5).expand([12]).to_event())
    powers = (group[:, None] / 140) ** np.arange(12)
    numpyro.deterministic("total", beta.sum())
    with numpyro.plate("rows", len(group)):
        numpyro.sample("y", dist.Normal(powers @ beta, 0.5), obs=y)


def angle(group, y=None):
    phase = numpyro.sample("phase", dist.VonMises(0.0, 0.01))
    numpyro.deterministic("sine", jnp.sin(phase))
    with numpyro.plate("rows", len(group)):
        numpyro.sample("y", dist.Normal(2 - jnp.sin(group + phase), 0.5), obs=y)
