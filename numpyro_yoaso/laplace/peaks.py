"""The start for a mixture of many rows: the highest of several peaks of its density.

So many rows pin the components down that a peak shows where the mass is, at one gradient a step.
"""

import dataclasses
import itertools
from collections.abc import Callable

import numpy as np
from scipy.optimize import minimize

from numpyro_yoaso.core.layout import Layout
from numpyro_yoaso.guides.components import Components, Marginal, disputed_sites
from numpyro_yoaso.guides.gaussian import numbered
from numpyro_yoaso.guides.reading import Reading
from numpyro_yoaso.laplace.probe import Probe
from numpyro_yoaso.svi.starts import RIVAL_NATS
from numpyro_yoaso.svi.whitened import tame

_MOST_ITERATIONS = 300
_MOST_ROUNDS = 6  # of splitting each component


@dataclasses.dataclass
class Peaks:
    """`starts` gives a point for each number.

    The probe's hyperparameters stay at the first one's, since a funnel's neck is a peak too.
    """

    probe: Probe
    reading: Reading
    num_rows: int
    starts: Callable[[int], np.ndarray]
    announce: Callable[[str], None]

    def __post_init__(self) -> None:
        gaussian, self._first = self.reading.gaussian, self.starts(0)
        self.sites = [
            Marginal(name, gaussian.sites[name].support, "loc", "scale", entries)
            for name, entries in numbered(gaussian.shapes).items()
        ]
        layout = Layout.of({"loc": np.zeros(gaussian.size)})
        counts = self.reading.description.component_counts
        self.components = Components(layout, self.sites, counts, self.num_rows)

    def _held(self, points: np.ndarray) -> np.ndarray:
        points[..., self.probe.hyper] = self._first[self.probe.hyper]
        return points

    def _climb(self, point: np.ndarray) -> tuple[float, np.ndarray]:
        def loss(x: np.ndarray) -> tuple[float, np.ndarray]:
            (density,), (grad,) = self.probe(x[None], singly=True)
            grad[self.probe.hyper] = 0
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

    def _split(self, best: dict[str, np.ndarray], turn: int, seed: int) -> np.ndarray | None:
        """Each component is split in its turn, and the one that is least missed is given up."""
        splits = (
            self.components.split(best["loc"], best, np.random.default_rng(seed), (turn, other))
            for other in range(max(self.components.counts) - 1)
        )
        if not len(points := np.array([point for point in splits if point is not None])):
            return None
        densities = self.probe(self._held(points), singly=True)[0]
        return points[np.argmax(np.nan_to_num(densities, nan=-np.inf))]

    def highest(
        self, num_starts: int, may_add_starts: bool, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray] | None:
        """That peak, and the latents in which a rival differs. None if no start has a density.

        With `may_add_starts`, it goes on until every component of the best has been split in vain.
        """
        peaks: list[tuple[float, np.ndarray]] = []
        best: dict[str, np.ndarray] = {}
        top, turn, fresh = -np.inf, 0, map(self.starts, itertools.count())
        turns = max(self.components.counts) * may_add_starts
        for number in range(num_starts + _MOST_ROUNDS * turns):
            if number >= num_starts and turn >= turns:
                break
            self.announce(f"start {number + 1}")
            point = None
            if best and number > 1 and (turn < turns or number % 2):
                point, turn = self._split(best, turn, int(rng.integers(2**32))), turn + 1
            point = tame(self.probe, self._held(next(fresh)) if point is None else point)
            if point is not None:
                peaks.append(self._climb(point))
                if peaks[-1][0] > top + RIVAL_NATS:
                    turn = 0
                if peaks[-1][0] > top + 1:
                    top, best = peaks[-1][0], self._moments(peaks[-1][1])
        if not best:
            return None
        floor = -np.inf if turn < turns else top - RIVAL_NATS
        others = [best | {"loc": point} for height, point in peaks if height > floor]
        names = disputed_sites(self.sites, best, others, self.components)
        flags = [np.full(site.entries.size, site.name in names) for site in self.sites]
        return best["loc"], np.concatenate(flags)
