"""How many nats are left to gain, estimated on fresh draws.

It rests on gradients, so a constant in the log density cannot change it.
"""

import dataclasses
from typing import NamedTuple

import jax
import numpy as np

from numpyro_yoaso.core.keys import MIRRORED_DRAWS
from numpyro_yoaso.svi.estimate import Estimate, FixedDraws, Request, estimate
from numpyro_yoaso.svi.loop import Loop
from numpyro_yoaso.svi.preconditioner import Array, Factor

GROUPS = 8
_SEARCH_EVALUATIONS = 60
_PASSES_BEFORE_SWEEPS = 4


class Gap(NamedTuple):
    estimate: float
    error: float
    gradient: np.ndarray  # whitened
    noise: np.ndarray  # the variance of each of its entries

    @classmethod
    def of(cls, gradients: np.ndarray) -> Gap:
        """Half the squared length of whitened gradients' mean, without the part that is noise."""
        products = gradients @ gradients.T / 2
        np.fill_diagonal(products, 0)
        jackknife = (products.sum() - 2 * products.sum(0)) / ((GROUPS - 1) * (GROUPS - 2))
        error = np.sqrt((GROUPS - 1) * jackknife.var())
        noise = gradients.var(0, ddof=1) / GROUPS
        return cls(max(float(jackknife.mean()), 0.0), float(error), gradients.mean(0), noise)

    @property
    def bound(self) -> float:
        return self.estimate + 2 * self.error

    def part(self, entries: np.ndarray) -> float:
        """The share of the estimate that lies in these entries."""
        return float(np.sum((self.gradient**2 - self.noise)[entries])) / 2


@dataclasses.dataclass
class Estimator:
    """Estimates the loss for the host, on seeds that nothing else uses."""

    loop: Loop
    fixed: FixedDraws
    rng: np.random.Generator

    def __post_init__(self) -> None:
        size, block = self.loop.state.anchor.size, len(self.fixed.preconditioner.block)
        dtype = self.loop.state.anchor.dtype
        self.zeros = np.zeros(size, dtype)
        self.identity = Factor(np.eye(block, dtype=dtype), np.ones(size, dtype))

    def new_seed(self) -> np.ndarray:
        return self.rng.integers(2**32, size=2, dtype=np.uint32)

    def at(
        self,
        x: Array,
        num_draws: int,
        *,
        seed: np.ndarray | None = None,
        factor: Factor | None = None,
        max_evaluations: int = 1,
        is_searching: bool = False,
        displacement: Array | None = None,
        true_gradient: Array | None = None,
    ) -> Estimate:
        in_a_sweep = 2 * self.fixed.sweep.length
        unit = in_a_sweep if 2 < in_a_sweep <= num_draws else MIRRORED_DRAWS
        request = Request(
            origin=x,
            factor=factor or self.identity,
            seed=self.new_seed() if seed is None else seed,
            num_draws=np.int32(-(-num_draws // unit) * unit),
            max_evaluations=np.int32(max_evaluations),
            displacement=self.zeros if displacement is None else displacement,
            true_gradient=self.zeros
            if true_gradient is None
            else true_gradient.astype(self.zeros.dtype),
            is_corrected=np.bool_(true_gradient is not None),
            is_measuring=np.bool_(max_evaluations == 1 and not is_searching),
        )
        loop = self.loop
        found = jax.device_get(loop.call(estimate, self.fixed, request, loop.state.mutable_state))
        loop.evaluations += int(found.evaluations) * int(request.num_draws)
        return found

    def gap(self, x: Array, factor: Factor, num_draws: int) -> Gap:
        groups = [self.at(x, num_draws // GROUPS, factor=factor) for _ in range(GROUPS)]
        if not all(np.isfinite(float(group.loss)) for group in groups):
            return Gap(np.inf, np.inf, self.zeros, self.zeros)
        return Gap.of(np.array([group.whitened_gradient for group in groups], float))

    def draws_for_a_test(self, steps: int) -> int:
        """More as the run goes on, and whole sweeps of the rows once they are affordable."""
        sweep = self.fixed.sweep
        num_draws = max(128, int(steps / 4 / sweep.batches_in_a_draw**0.5))
        return max(num_draws, 2 * GROUPS * sweep.length) if self.can_sweep(steps) else num_draws

    def can_sweep(self, steps: int) -> bool:
        sweep = self.fixed.sweep
        return bool(sweep.plates) and steps >= _PASSES_BEFORE_SWEEPS * sweep.steps_in_a_pass

    def newton_step(self, x: Array, factor: Factor, gap: Gap) -> Array:
        """Where a Newton step leads.

        Each parameter's step is shrunk by the share of its gradient that is noise.
        """
        sizes = self.fixed.preconditioner.geometry.layout.sizes
        owner = np.repeat(np.arange(len(sizes)), sizes)
        noise, power = (np.bincount(owner, v, len(sizes)) for v in (gap.noise, gap.gradient**2))
        weights = np.maximum(1 - noise / (power + 1e-30), 0)
        step = np.clip(-weights[owner] * gap.gradient, -1, 1).astype(self.zeros.dtype)
        return self.at(x, 0, factor=factor, displacement=step).point

    def hidden_gain(
        self, x: Array, factor: Factor, gap: Gap, num_draws: int
    ) -> tuple[float, Array]:
        """What can be gained along a Newton step, and the point where.

        The learned curvature can miss a long flat valley, where a small gradient hides a large gap.
        """
        step = self.at(
            x,
            MIRRORED_DRAWS,
            factor=factor,
            max_evaluations=_SEARCH_EVALUATIONS,
            true_gradient=gap.gradient,
        ).displacement
        seed = self.new_seed()

        def along(fraction: float, num_draws: int) -> Estimate:
            displacement = (fraction * step).astype(step.dtype)
            return self.at(x, num_draws, seed=seed, factor=factor, displacement=displacement)

        descent = -float(along(0, num_draws).whitened_gradient @ step)
        if not descent > 0:
            return 0.0, x
        ascent = max(float(along(1, num_draws).whitened_gradient @ step), 0)
        better = along(descent / (descent + ascent), 0).point
        return self.difference(x, better, num_draws), better

    def gain_ahead(self, x: Array, earlier: Array, num_draws: int) -> tuple[float, Array]:
        """The same, along the way that the fit has come since `earlier`.

        A diagonal curvature misses a valley in which many parameters must move together, and so
        does L-BFGS on a few minibatches.
        """
        way, seed = np.asarray(x) - earlier, self.new_seed()
        here, behind = (self.at(p, num_draws, seed=seed).gradient @ way for p in (x, earlier))
        if not here > behind:
            return 0.0, x
        better = x + np.clip(here / (behind - here), -1, 4) * way
        return self.difference(x, better, num_draws), better

    def difference(self, x: Array, better: Array, num_draws: int) -> float:
        """The loss at `x` less that at `better`, on common draws."""
        seed = self.new_seed()
        here, there = (self.at(point, num_draws, seed=seed) for point in (x, better))
        direct = float(here.loss) - float(there.loss)
        if abs(direct) > 100 * np.finfo(self.zeros.dtype).eps * abs(here.loss):
            return direct
        # Rounding hides the difference, but not the slopes.
        return float((here.gradient + there.gradient) @ (np.asarray(x) - np.asarray(better))) / 2
