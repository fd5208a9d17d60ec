import jax
import matplotlib
import numpy as np
import pytest

import numpyro_yoaso as yo

matplotlib.use("Agg")
# The models here are tiny, so nearly all their time would go to optimizing the compiled code.
jax.config.update("jax_disable_most_optimizations", True)
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


@pytest.fixture(scope="session", autouse=True)
def compile_once(tmp_path_factory):
    jax.config.update("jax_compilation_cache_dir", str(tmp_path_factory.mktemp("compiled")))


@pytest.fixture
def optimized():
    """For a test that runs for longer than it compiles."""
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", True)


@pytest.fixture(params=[yo.YOASOVI, yo.QMCSVI, yo.JamesSteinSVI], ids=lambda kind: kind.__name__)
def Kernel(request):
    return request.param


@pytest.fixture
def compilations():
    """The names of the functions that XLA compiles during a test."""
    names = []

    def record(event, duration, fun_name=None, **_):
        if event.endswith("backend_compile_duration"):
            names.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(record)
    yield names
    jax.monitoring.unregister_event_duration_listener(record)


@pytest.fixture(scope="module", autouse=True)
def free_compiled_code():
    """Thousands of live executables exhaust a process's memory mappings."""
    yield
    jax.clear_caches()


@pytest.fixture(autouse=True)
def same_data_in_any_order(request, monkeypatch):
    monkeypatch.setattr(request.module, "RNG", np.random.default_rng(0), raising=False)
