"""The start for a mixture of many rows: the highest of several peaks of its density.

So many rows pin the components down that a peak shows where the mass is, at one gradient a step.
"""

import dataclasses
from collections.abc import Callable

import numpy as np
from scipy.optimize import minimize

from numpyro_yoaso.core.density import Probe
from numpyro_yoaso.core.layout import Layout
from numpyro_yoaso.fitting.nested import tame
from numpyro_yoaso.fitting.starts import RIVAL_NATS, more_starts_needed
from numpyro_yoaso.guides.components import Components, Marginal, disputed_sites
from numpyro_yoaso.guides.gaussian import numbered
from numpyro_yoaso.guides.reading import Reading

_MOST_ITERATIONS = 300


@dataclasses.dataclass
class Peaks:
    """`probe` has no hyperparameters. `starts` gives a point for each number."""

    probe: Probe
    reading: Reading
    num_rows: int
    starts: Callable[[int], np.ndarray]
    announce: Callable[[str], None]

    def __post_init__(self) -> None:
        gaussian = self.reading.gaussian
        self.sites = [
            Marginal(name, gaussian.sites[name].support, "loc", "scale", entries)
            for name, entries in numbered(gaussian.shapes).items()
        ]
        layout = Layout.of({"loc": np.zeros(gaussian.size)})
        counts = self.reading.description.component_counts
        self.components = Components(layout, self.sites, counts, self.num_rows)

    def _climb(self, point: np.ndarray) -> tuple[float, np.ndarray]:
        def loss(x: np.ndarray) -> tuple[float, np.ndarray]:
            (density,), (grad,) = self.probe(x[None], singly=True)
            is_finite = np.isfinite(density) and np.isfinite(grad).all()
            return (-density, -grad) if is_finite else (wall, 0 * x)

        # SciPy's line search backs away from a high wall, but gives up at an infinite one.
        wall = 1 + 2 * abs(self.probe(point[None], singly=True)[0][0])
        options = {"maxiter": _MOST_ITERATIONS, "ftol": 1e-8, "maxcor": 30}
        found = minimize(loss, point, jac=True, method="L-BFGS-B", options=options)
        return -found.fun, found.x

    def _moments(self, point: np.ndarray) -> dict[str, np.ndarray]:
        hessian = self.probe.curvature(point[None], np.eye(len(point)))
        return {"loc": point, "scale": (np.abs(hessian.diagonal()) + 1e-12) ** -0.5}

    def highest(
        self, num_starts: int, may_add_starts: bool, rng: np.random.Generator
    ) -> tuple[np.ndarray, tuple[str, ...]] | None:
        """That peak, and the sites in which a rival differs. None if no start has a density."""
        peaks: list[tuple[float, np.ndarray]] = []
        best: dict[str, np.ndarray] = {}
        top = -np.inf

        def is_unsettled() -> bool:
            return may_add_starts and more_starts_needed([h for h, _ in peaks], [1] * len(peaks))

        for number in range(num_starts * (4 if may_add_starts else 1)):
            if number >= num_starts and not is_unsettled():
                break
            self.announce(f"start {number + 1}")
            point = None
            if best and number > 1 and number % 4:
                point = self.components.split(best["loc"], best, rng)
            point = tame(self.probe, self.starts(number) if point is None else point)
            if point is not None:
                peaks.append(self._climb(point))
                if peaks[-1][0] > top + 1:
                    top, best = peaks[-1][0], self._moments(peaks[-1][1])
        if not best:
            return None
        floor = -np.inf if is_unsettled() else top - RIVAL_NATS
        others = [best | {"loc": point} for height, point in peaks if height > floor]
        return best["loc"], disputed_sites(self.sites, best, others, self.components)
