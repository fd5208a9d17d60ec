"""What is carried from step to step."""

from typing import TYPE_CHECKING, Any, NamedTuple

import jax

if TYPE_CHECKING:  # These modules import this one.
    from numpyro_yoaso.svi.acceptance import AcceptanceState
    from numpyro_yoaso.svi.averaging import Trend
    from numpyro_yoaso.svi.shrinkage import Moments


class State(NamedTuple):
    """A kernel's state. It starts with the fields of NumPyro's `SVIState`.

    Vectors hold all the parameters, flat and unconstrained.
    """

    optim_state: Any
    mutable_state: Any
    rng_key: jax.Array
    step: jax.Array
    point_seed: jax.Array  # scrambles the points that are walked across steps
    anchor: jax.Array  # the last point at which a step was accepted
    average: jax.Array  # what `get_params` reports
    num_finite: jax.Array
    failures_in_a_row: jax.Array
    acceptance: "AcceptanceState"
    trend: "Trend | None"
    shrinkage: "Moments | None"
    transport: Any = None  # the map through which the parameters act, if a warm-up made one
