"""Whether to take a step: the paired rule, and the rule as published (Dayta, 2024)."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from numpyro_yoaso.core.layout import full
from numpyro_yoaso.core.staging import Staged
from numpyro_yoaso.svi.objective import parts

_MIN_GAIN = 1e-8
RULES = ("paired", "published", None)
FORMS = ("linear", "metropolis")


class AcceptanceState(NamedTuple):
    accepted_loss: jax.Array  # of the last accepted draw
    log_noise: jax.Array
    rejections_in_a_row: jax.Array
    gain: jax.Array  # the multiplier on the optimizer's steps, at most 1


@parts("tempering")
@dataclasses.dataclass(frozen=True)
class Acceptance:
    """Accepts with probability `1 - M r` or `exp(-M r)`, where the loss has risen by `r`.

    The paired rule measures the rise along the pending step on one fresh draw, in units of a
    draw's noise. The published rule measures it since the last accepted draw, relative to that
    draw's loss.
    """

    rule: str | None
    form: str
    tempering: Staged | None  # from the step, counted from 1

    def init(self, dtype: np.dtype) -> AcceptanceState:
        never, zero, one = (full((), value, dtype) for value in (np.inf, 0, 1))
        return AcceptanceState(never, zero, full((), 0, np.int32), one)

    def _strictness(self, step: jax.Array) -> jax.Array | float:
        if self.tempering is not None:
            return self.tempering(step + 1)
        return 3 * jnp.log(step + 1.0) if self.rule == "published" else 3.0

    def probability(
        self,
        state: AcceptanceState,
        step: jax.Array,
        loss: jax.Array,
        anchor_loss: jax.Array,
        leniency: jax.Array | float,
    ) -> jax.Array:
        if self.rule is None:
            return jnp.ones_like(loss)
        if self.rule == "paired":
            rise = (loss - anchor_loss) / jnp.exp(state.log_noise) / leniency
        else:
            rise = (loss - state.accepted_loss) / jnp.abs(state.accepted_loss)
        # With nothing finite to compare with, the rise is NaN and the step goes ahead.
        penalty = jnp.where(rise > 0, self._strictness(step) * rise, 0).astype(loss.dtype)
        return jnp.exp(-penalty) if self.form == "metropolis" else jnp.maximum(1 - penalty, 0)

    def update(
        self,
        state: AcceptanceState,
        accepted: jax.Array,
        loss: jax.Array,
        anchor_loss: jax.Array,
        surplus: jax.Array,
    ) -> AcceptanceState:
        """`surplus` is how far this step's probability was above the optimizer's target."""
        # Both losses are at the anchor, on different draws.
        spread = jnp.log1p(jnp.abs(anchor_loss - state.accepted_loss))
        log_noise = jnp.where(
            jnp.isfinite(spread), 0.8 * state.log_noise + 0.2 * spread, state.log_noise
        )
        # A draw that fails at the anchor too says nothing about the step's length.
        steers = (self.rule == "paired") & jnp.isfinite(anchor_loss)
        gain = state.gain * jnp.exp(jnp.where(steers, 0.05 * surplus, 0))
        return AcceptanceState(
            jnp.where(accepted, loss, state.accepted_loss),
            log_noise,
            jnp.where(accepted, 0, state.rejections_in_a_row + 1),
            jnp.clip(gain, _MIN_GAIN, 1),
        )
