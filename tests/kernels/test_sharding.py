import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
from numpyro.infer import Trace_ELBO
from numpyro.optim import Adam

import numpyro_yoaso as yo
from tests.cases import KEY, guide, model

SCRIPT = [sys.executable, Path(__file__).with_name("sharded_fit.py")]


def outputs(*commands):
    processes = [
        subprocess.Popen(c, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        for c in commands
    ]
    try:
        return [process.communicate(timeout=900)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()


def test_sharded_over_devices():
    (output,) = outputs(SCRIPT)
    assert "matches on 2 devices" in output, output


def test_sharded_over_two_processes():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    for output in outputs(*([*SCRIPT, address, rank] for rank in "01")):
        assert "matches on 2 devices" in output, output


def test_memory_does_not_grow_with_the_particles():
    y = np.zeros((20_000, 2), np.float32)

    def working_bytes(loss):
        kernel = yo.YOASOVI(model, guide, Adam(0.1), loss)
        compiled = jax.jit(kernel.update).lower(kernel.init(KEY, y), y).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    for kind in Trace_ELBO, yo.Score_ELBO:
        assert working_bytes(kind(2048)) < 2 * working_bytes(kind(128))
