"""Errors cross between processes whole."""

import pickle

import numpy as np
from numpyro.optim import Adam

import numpyro_yoaso as yo
from tests.cases import KEY, Y, assert_same, guide, model


def test_errors_survive_pickle_with_a_state_to_go_on_from():
    kernel = yo.YOASOVI(model, guide, Adam(0.1))
    part, whole = (kernel.run(KEY, steps, Y, progress_bar=False) for steps in (5, 10))
    errors = yo.Interrupted(part), yo.FitError("No finite step.", part.state, "y")
    interrupted, failed = copies = pickle.loads(pickle.dumps(errors))
    for error, copy in zip(errors, copies, strict=True):
        assert (type(copy), str(copy)) == (type(error), str(error))
        resumed = kernel.run(KEY, 5, Y, init_state=copy.state, progress_bar=False)
        assert_same(resumed.params, whole.params)
    assert (failed.site, interrupted.result.status) == ("y", part.status)
    np.testing.assert_array_equal(interrupted.result.trace.accepted, whole.trace.accepted[:5])
