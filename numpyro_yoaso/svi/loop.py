"""The one loop: compiled chunks, with the progress bar and Ctrl-C between them."""

import dataclasses
import functools
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from tqdm import tqdm

from numpyro_yoaso.core.errors import FitError, check_deadline
from numpyro_yoaso.core.results import Trace
from numpyro_yoaso.core.staging import Compiler, replicate
from numpyro_yoaso.svi.objective import Objective
from numpyro_yoaso.svi.state import State
from numpyro_yoaso.svi.step import Step

MAX_CHUNK = 16384
_SECONDS_A_CHUNK = 0.25
_SHARED_LENGTH = 100
MAX_FAILURES = 300  # in a row
ENDLESS = np.iinfo(np.int32).max
# The state, how many steps were taken, and their records.
_Carry = tuple[State, jax.Array, jax.Array]
# One step: the next state, the loss and the record.
Update = Callable[[State], tuple[State, tuple[jax.Array, Trace]]]


class NoProgress(Exception):
    """No step is finite any more."""


class Progress(NamedTuple):
    """A state and the records that led to it: one value, so that Ctrl-C cannot part them."""

    state: State
    records: tuple[np.ndarray, ...] = ()

    @property
    def num_steps(self) -> int:
        return sum(map(len, self.records))

    def losses_and_trace(self) -> tuple[jax.Array, Trace]:
        empty = np.zeros((0, 6), self.state.anchor.dtype)
        losses, accepted, chance, size, factor, skipped = np.concatenate([empty, *self.records]).T
        return jax.device_put((losses, Trace(accepted > 0, chance, size, factor, skipped > 0)))


def record_of(loss: jax.Array, trace: Trace) -> jax.Array:
    return jnp.stack([loss, *trace], dtype=loss.dtype)


def take_steps(
    step: Step, objective: Objective, state: State, length: jax.Array, patience: jax.Array
) -> _Carry:
    """Up to `length` steps: the state, their number, and their records in one buffer."""

    def unfinished(carry: _Carry) -> jax.Array:
        state, done, _ = carry
        return (done < length) & (state.acceptance.rejections_in_a_row < patience)

    def advance(carry: _Carry) -> _Carry:
        state, done, records = carry
        state, outcome = step(objective, state)
        return state, done + 1, records.at[done].set(record_of(*outcome))

    start = state, jnp.zeros((), jnp.int32), jnp.zeros((MAX_CHUNK, 6), state.anchor.dtype)
    return replicate(jax.lax.while_loop(unfinished, advance, start), objective)


def scan_steps(update: Update, state: State, length: int) -> tuple[State, jax.Array, Trace]:
    """The same inside `jit`, `vmap` or `grad`: the state, the losses and the trace."""

    def raise_if(is_stuck: np.ndarray) -> None:
        if is_stuck:
            raise FitError(
                "No finite step can be taken. Call run outside jit and vmap to learn the site."
            )

    state, records = jax.lax.scan(lambda s, _: update(s), state, length=length)
    is_stuck = (state.num_finite == 0) | (state.failures_in_a_row >= MAX_FAILURES)
    jax.debug.callback(raise_if, _in_every_lane(is_stuck))
    return state, *records


@jax.custom_batching.custom_vmap
def _in_every_lane(flag: jax.Array) -> jax.Array:
    return flag


@_in_every_lane.def_vmap
def _(axis_size: int, in_batched: list[bool], flags: jax.Array) -> tuple[jax.Array, bool]:
    return _in_every_lane(flags.all()), False


@dataclasses.dataclass
class Loop:
    """Steps on the host's command. `chunk` is called as `take_steps` is."""

    call: Compiler
    step: Step
    objective: Any
    progress: Progress
    bar: tqdm
    deadline: float | None
    chunk: Callable[..., tuple] | None = None
    evaluations: int = 0
    _length: int = 2

    def announce(self, stage: str) -> None:
        check_deadline(self.deadline)
        self.bar.set_description_str(stage, refresh=stage != "steps")

    @property
    def state(self) -> State:
        return self.progress.state

    def place(self, state: State) -> None:
        self.progress = self.progress._replace(state=state)

    def advance_to(self, num_steps: int, patience: int | None = None) -> bool:
        """Step until `num_steps` are recorded. False if `patience` straight rejections end it."""
        remaining = num_steps - self.progress.num_steps
        options = {"may_loop": True, "is_long": self.step.optimizer.may_travel}
        chunk = self.chunk or functools.partial(self.call, take_steps, **options)
        while remaining > 0:
            self.announce("steps")
            length = min(self._length, remaining)
            began = time.perf_counter()
            state, done, buffer = chunk(
                self.step, self.objective, self.state, length, patience or ENDLESS
            )
            records = np.asarray(buffer)[: int(done)].copy()
            self.evaluations += self.step.evaluations(self.state, state)
            self.progress = Progress(state, (*self.progress.records, records))
            remaining -= len(records)
            self._show(records)
            if int(state.failures_in_a_row) >= MAX_FAILURES:
                raise NoProgress
            if len(records) < length:
                return False
            affordable = length * _SECONDS_A_CHUNK / (time.perf_counter() - began)
            if jax.process_count() > 1:  # All must make the same calls, whatever their clocks say.
                affordable = _SHARED_LENGTH
            self._length = int(np.clip(affordable, 1, MAX_CHUNK))
        if int(self.state.num_finite) == 0:
            raise NoProgress
        return True

    def _show(self, records: np.ndarray) -> None:
        finite = records[np.isfinite(records[:, 0])]
        if len(finite):
            loss, accepted = finite[:, :2].mean(0, dtype=float)
            self.bar.set_postfix_str(f"loss {loss:.6g}, accepted {accepted:.0%}", refresh=False)
        self.bar.update(len(records))
