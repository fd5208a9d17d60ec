"""What is carried from step to step."""

from typing import TYPE_CHECKING, Any, NamedTuple

import jax

from numpyro_yoaso.core.layout import MutableState

if TYPE_CHECKING:  # These modules import this one.
    from numpyro_yoaso.guides.mapping import MapFrame
    from numpyro_yoaso.svi.acceptance import AcceptanceState
    from numpyro_yoaso.svi.assembly import ParamFrame
    from numpyro_yoaso.svi.averaging import Trend
    from numpyro_yoaso.svi.shrinkage import Moments


class State(NamedTuple):
    """A kernel's state. It starts with the fields of NumPyro's `SVIState`.

    Vectors hold all the parameters, flat and unconstrained.
    """

    optim_state: Any
    mutable_state: MutableState
    rng_key: jax.Array
    step: jax.Array
    point_seed: jax.Array  # scrambles the points that are walked across steps
    anchor: jax.Array  # the last point at which a step was accepted
    average: jax.Array  # what `get_params` reports
    num_finite: jax.Array
    failures_in_a_row: jax.Array
    acceptance: AcceptanceState
    trend: Trend | None
    shrinkage: Moments | None
    # What turns `average` into `params`. A state carries its own, so a later fit cannot change it.
    frame: MapFrame | ParamFrame | None = None
