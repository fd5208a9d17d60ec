"""Where a posterior's mass lies: its modes, each with a map, and any mass far from their peaks."""

from typing import NamedTuple

import jax
import numpy as np

from numpyro_yoaso.analysis.draws import MappedDraws
from numpyro_yoaso.analysis.refinement import Refinement
from numpyro_yoaso.chains.sampler import Sampler
from numpyro_yoaso.core.keys import words_of
from numpyro_yoaso.density.density import trace_density
from numpyro_yoaso.density.gradients import LANES
from numpyro_yoaso.laplace.build import Builder, Built, NoMap
from numpyro_yoaso.laplace.journal import Journal
from numpyro_yoaso.laplace.pullback import HostMap
from numpyro_yoaso.laplace.search import Record
from numpyro_yoaso.laplace.shares import shares_of
from numpyro_yoaso.laplace.shelves import Shelves, find_shelves
from numpyro_yoaso.laplace.starts import Starts, from_priors
from numpyro_yoaso.laplace.target import Target
from numpyro_yoaso.laplace.transport import Transport

_ASTRAY = 0.2  # a share of a map's draws


class Survey(NamedTuple):
    """`targets` has a part of the posterior for each mode, and `shelves` what lies beyond each.

    Attributes:
        rivals: The sites in which the modes differ.
        is_complete: Whether the starts settled, and every mode that they found has its map.
    """

    targets: list[Target]
    shelves: list[Shelves]
    record: Record
    rivals: tuple[str, ...]
    is_complete: bool

    @property
    def is_simple(self) -> bool:
        """Whether all the mass is around one peak."""
        return len(self.targets) == 1 and not self.shelves[0].sites

    def samplers(self, rng_key: jax.Array) -> tuple[Sampler, ...]:
        """Empty if any mode's cannot start."""
        rngs = np.random.default_rng([*words_of(rng_key), 2]).spawn(len(self.targets))
        reaches = (s.reaches for s in self.shelves)
        found = [*filter(None, map(Sampler.start, self.targets, reaches, rngs, strict=True))]
        return tuple(found) if len(found) == len(self.targets) else ()


def survey(refinement: Refinement, rng_key: jax.Array, deadline: float | None) -> Survey:
    """A default fit has searched already. For any other, the search is made here."""
    fitted, packing, gradients = refinement.fitted, refinement.packing, refinement.gradients
    draws, description = fitted.draws, fitted.traced.description
    own, record = (draws.map, draws.record) if isinstance(draws, MappedDraws) else (None, None)

    def build(first: np.ndarray, num_starts: int | None) -> Built | None:
        density, place = refinement.joint.density, lambda noise: noise
        if not num_starts:
            density = trace_density(fitted.traced.run, places=True).density
            place = from_priors(fitted.call, density, packing)
        starts = Starts(description, packing, place, first, words_of(rng_key), gradients)
        timed = gradients.until(deadline)
        try:
            return Builder(density, timed, starts, Journal(timed))(num_starts, 0)
        except NoMap:
            return None

    is_complete = True
    if own is None or record is None:
        flat = draws.flat(rng_key, packing, 4 * LANES).astype(float)
        # A point estimate gets an sd all the same.
        mean, sd = np.median(flat, 0), np.where(flat.std(0) > 1e-12, flat.std(0), 0.1)
        built = build(mean, None)
        own = HostMap(built.transport if built else Transport.diagonal(mean, sd))
        record = built.record if built else Record.none(packing.size)
        is_complete = not (built and built.is_provisional)
    others = [build(np.asarray(point, float), 1) for point in record.rivals]
    is_complete &= record.is_settled and not any(each and each.is_provisional for each in others)
    rng, targets = np.random.default_rng([*words_of(rng_key), 4]), [Target(gradients, own)]
    is_apart = np.zeros(packing.size, bool)
    if others:
        maps = [other and HostMap(other.transport) for other in others]
        targets, is_apart = _shared_out(targets[0], maps, np.asarray(record.rivals), rng)
    shelves = [find_shelves(target, packing, rng) for target in targets]
    names = tuple(name for name, entries in packing.split(is_apart).items() if entries.any())
    return Survey(targets, shelves, record, names, is_complete)


def _shared_out(
    best: Target, maps: list[HostMap | None], peaks: np.ndarray, rng: np.random.Generator
) -> tuple[list[Target], np.ndarray]:
    """A target for each mode, from the rivals' maps and peaks, and where the modes differ."""
    noise = rng.standard_normal((8 * LANES, peaks.shape[1]), best.gradients.dtype)
    low, centre, high = np.quantile(best.latents(noise), [0.16, 0.5, 0.84], 0)
    targets, sd = [best], (high - low) / 2
    for own, peak in zip(maps, peaks, strict=True):
        way, target = (peak - centre) / sd**2, best._replace(map=own)
        # The map of a slight mode may have slid off it, or spread over the best one too.
        if not own or np.mean((target.latents(noise) - (peak + centre) / 2) @ way < 0) > _ASTRAY:
            target = best._replace(map=HostMap(Transport.diagonal(peak, sd)))
        targets.append(target)
    points = [target(noise) for target in targets]
    low, means, high = np.quantile([p.latents for p in points], [0.16, 0.5, 0.84], 1).astype(float)
    heights, sds = np.array([-np.nanmedian(p.energy) for p in points]), (high - low) / 2
    shares = shares_of(means, sds, np.nan_to_num(heights - heights.max(), nan=-9).clip(-9))
    targets = [target._replace(share=s) for target, s in zip(targets, shares, strict=True)]
    return targets, (np.abs(means - means[0]) > sds + sds[0]).any(0)
