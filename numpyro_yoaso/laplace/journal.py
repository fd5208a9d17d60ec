"""A record of how a map is being built."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from numpyro_yoaso.core.results import Stage
from numpyro_yoaso.density.gradients import Gradients

if TYPE_CHECKING:
    from numpyro_yoaso.laplace.conditional import Conditional, Conditionals


class Journal:
    """It shows each stage as it begins, and keeps the best Gaussian in case the time runs out."""

    def __init__(self, gradients: Gradients, show: Callable[[str], None] = lambda _: None) -> None:
        self._gradients, self._show = gradients, show
        self._stages: list[tuple[str, list[tuple[int, float]]]] = []
        self._best: tuple[Conditionals, Conditional] | None = None

    def announce(self, stage: str) -> None:
        if not self._stages or stage != self._stages[-1][0]:
            self._stages.append((stage, []))
        self._show(stage)

    def note(self, fitter: Conditionals, at: Conditional) -> None:
        if np.isfinite(at.elbo):
            self._stages[-1][1].append((self._gradients.count, float(at.elbo)))
            if not self._best or at.elbo > self._best[1].elbo:
                self._best = fitter, at

    @property
    def stages(self) -> tuple[Stage, ...]:
        return tuple(Stage(name, *zip(*rows, strict=True)) for name, rows in self._stages if rows)

    def best(self) -> tuple[np.ndarray, np.ndarray] | None:
        """Its mean and its sds, which are 0 for the entries that it is given."""
        if not self._best:
            return None
        (fitter, at), join = self._best, self._best[0].coordinates.join
        draws = join(at.hyper, at.mean + at.precision.colour(fitter.noise(32)))
        return draws.mean(0), (draws - draws[0]).std(0)
