"""Fits on data sharded over every device, and checks the results against one device's.

`test_sharding.py` runs it, alone or with an address and a rank as one of two processes.
"""

import functools
import sys

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import numpyro_yoaso as yo

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 1 if sys.argv[1:] else 2)
jax.config.update("jax_disable_most_optimizations", True)
if sys.argv[1:]:
    jax.distributed.initialize(
        sys.argv[1], 2, int(sys.argv[2]), coordinator_bind_address=sys.argv[1]
    )

ROWS = 400
rng = np.random.default_rng(0)
X = rng.normal(size=(ROWS, 3)).astype(np.float32)
y = (X @ [1.0, -2.0, 0.5] + rng.normal(size=ROWS)).astype(np.float32)
by_rows = NamedSharding(Mesh(np.array(jax.devices()), "rows"), PartitionSpec("rows"))
sharded = [jax.make_array_from_callback(a.shape, by_rows, a.__getitem__) for a in (X, y)]
shardings = []


def model(X, y):
    beta = numpyro.sample("beta", dist.Normal(0, 5).expand([3]).to_event())
    with numpyro.plate("rows", ROWS):
        mean = X @ beta + numpyro.sample("own", dist.Normal(0, 0.5))
        if isinstance(mean, jax.core.Tracer) and jax.typeof(X).sharding.mesh.size > 1:
            jax.debug.inspect_array_sharding(mean, callback=shardings.append)
        numpyro.sample("y", dist.Normal(mean, 1), obs=y)


def both(method, *args):
    return (
        method(jax.random.key(0), *args, *data, progress_bar=False) for data in ((X, y), sharded)
    )


one, many = both(yo.QMCSVI(model, optim=numpyro.optim.Adam(0.01)).run, 50)
np.testing.assert_allclose(many.losses, one.losses, rtol=1e-4)
np.testing.assert_allclose(many.params["own_auto_loc"], one.params["own_auto_loc"], atol=1e-3)

# Collectives between processes are slow on a busy machine, so there the fit is cut short.
limits = {"max_steps": 20, "num_starts": 1} if sys.argv[1:] else {}
one, many = both(functools.partial(yo.YOASOVI(model).fit, **limits))
assert many.converged == one.converged
assert one.converged or limits
np.testing.assert_allclose(many.params["auto_loc"], one.params["auto_loc"], atol=0.05)
if not sys.argv[1:]:
    kernel, found = yo.YOASOVI(model), []
    for data in (X, y), sharded:
        result = kernel.fit(jax.random.key(0), *data, progress_bar=False)
        saved = yo.to_arviz(kernel, result, *data, refine=True, progress_bar=False)
        new = yo.predict(model, saved, data[0], None, redraw=["own"], progress_bar=False)
        found.append(new.predictions["y"].mean(("chain", "draw")))
    np.testing.assert_allclose(*found, atol=0.2)
assert shardings and not any(s.is_fully_replicated for s in shardings), shardings
print("matches on", jax.device_count(), "devices")
