"""From a model's density to a transport map: the roles of its latents, its modes, the map."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpyro.distributions import constraints
from threadpoolctl import ThreadpoolController

from numpyro_yoaso.core.errors import OutOfTime
from numpyro_yoaso.core.layout import Packing
from numpyro_yoaso.density.density import Density
from numpyro_yoaso.density.gradients import LANES, Gradients, OverLimit
from numpyro_yoaso.density.structure import Structure, find_structure
from numpyro_yoaso.laplace import roles
from numpyro_yoaso.laplace.conditional import Conditionals, most_for_stein
from numpyro_yoaso.laplace.coordinates import Coordinates, Guess, tame
from numpyro_yoaso.laplace.form import Form
from numpyro_yoaso.laplace.journal import Journal
from numpyro_yoaso.laplace.modes import Climber, Mode
from numpyro_yoaso.laplace.pattern import Pattern, find_pattern, in_small_sites, unit_vectors
from numpyro_yoaso.laplace.scouts import Scouts
from numpyro_yoaso.laplace.search import Found, Record, search
from numpyro_yoaso.laplace.slices import Slice, Slices
from numpyro_yoaso.laplace.starts import Starts
from numpyro_yoaso.laplace.tabulation import tabulate
from numpyro_yoaso.laplace.transport import Transport

NUM_STARTS, _BEFORE_SCOUTS = 5, 3
# In nanoseconds, going by the trace. Past it, no start is added unless the earlier ones disagree.
_BUDGET_FOR_STARTS = 3e8
_ON_THE_HOST = np.array([8000, 40])  # nanoseconds for a gradient, and for each of its entries
# Past both, the chains do without hyperparameters in less time than those would take.
_MOST_TIME, _MOST_GRADIENTS = 4e9, 1e5
_PILOT = 6  # iterations
_FEWEST_DRAWS = 4
_UNSETTLED = 0.5  # nats
_WILD = 0.3  # nats a latent by which mean-field then misses
_UNBOUNDED = 1e15  # an sd


class NoMap(Exception):
    """No map could be made. The message says why."""


class _TooWild(Exception):
    """The Hessian changes too much for its size. It has a point, and a guess at the sds."""


class Built(NamedTuple):
    """A map of the best mode.

    Attributes:
        mean: That of the latents.
        sd: Theirs, roughly.
        covariance: That of the first few.
        parameters: The model's own, unconstrained.
        divergence: Roughly, the nats by which its Gaussian misses the posterior.
        summary: The map's form in words, with anything cheaper that had to stand in.
        rivals: The sites in which another mode of comparable mass differs.
        is_provisional: Whether the time ran out first.
    """

    transport: Transport
    mean: np.ndarray
    sd: np.ndarray
    covariance: np.ndarray
    parameters: np.ndarray
    divergence: float
    summary: str
    rivals: tuple[str, ...]
    record: Record
    is_provisional: bool = False


class _Design(NamedTuple):
    climber: Climber
    roles: roles.Roles
    left_out: list[str]  # hyperparameters that would cost too much


@functools.cache
def _thread_pools() -> ThreadpoolController:
    return ThreadpoolController()


@contextlib.contextmanager
def on_the_host() -> Iterator[None]:
    """Overflow is met by looking at results. BLAS threads that wait for work would starve XLA's."""
    with np.errstate(all="ignore"), _thread_pools().limit(limits=1, user_api="blas"):
        yield


@dataclasses.dataclass(frozen=True)
class Builder:
    """Makes the map of a density.

    Attributes:
        starts: Their packing is that of `gradients`: the latents, then the density's parameters.
    """

    density: Density
    gradients: Gradients
    starts: Starts
    journal: Journal

    @property
    def _packing(self) -> Packing:
        return self.starts.packing

    @functools.cached_property
    def _structure(self) -> Structure:
        return find_structure(self.density)

    @functools.cached_property
    def _site(self) -> np.ndarray:
        return np.repeat(np.arange(len(self._packing.sizes)), [*self._packing.sizes.values()])

    def _coordinates(self, given: list[str]) -> Coordinates:
        packing, previous = self._packing, np.full(self._packing.size, -1)
        for name, axis in self._structure.walks.items():
            walk = np.moveaxis(packing.entries[name], axis, 0)
            previous[walk[1:]] = walk[:-1]
        held = packing.positions([*self.density.parameters, *given])
        return Coordinates(
            self.gradients, held, np.setdiff1d(np.arange(packing.size), held), previous
        )

    def _design(self, point: np.ndarray, sds: np.ndarray, is_wild: bool = False) -> _Design:
        """From the Hessian's pattern at a point."""
        description, packing = self.density.description, self._packing
        names = roles.candidates(description, self._structure)
        cheap = most_for_stein(self.gradients.cost)

        def pattern_given(shared: list[str]) -> tuple[Coordinates, Pattern]:
            own = self._coordinates(shared)
            product = functools.partial(own.products, point[own.given], own.totals(point)[None])
            return own, find_pattern(product, self._site[own.rest], sds[own.rest])

        wide, pattern = pattern_given(roles.surely_shared(names, packing))
        chosen, left_out = roles.assign_roles(description, names, packing, pattern, wide.rest), []
        own = self._coordinates([*chosen.hyperparameters, *chosen.owners])
        site, sites = self._site[own.rest], [*packing.shapes]
        form = Form.of(pattern.among(np.searchsorted(wide.rest, own.rest)), site, cheap)
        # As under a horseshoe, where each coefficient's scale bears on all the others.
        inner_scales = {*names} - {*chosen.hyperparameters, *chosen.owners}
        has_scales = any(not description.sites[n].is_on(constraints.real) for n in inner_scales)
        if (is_wild or has_scales) and form.num_border > cheap:
            raise _TooWild(point, sds)
        if is_wild or (chosen.hyperparameters and self._costs_too_much(form, chosen)):
            chosen, left_out = roles.Roles([], {}), [*chosen.hyperparameters, *chosen.owners]
            own, pattern = pattern_given([])
            form = Form.of(pattern, self._site[own.rest], cheap)
        if self._structure.multipliers & {sites[site] for site in form.cut}:
            raise NoMap("large crossed sites multiply each other")
        own = dataclasses.replace(own, rest=own.rest[form.order])
        # Only the hyperparameters' gradient needs many draws where the density is nearly Gaussian.
        num_draws = LANES if len(own.given) else max(self.gradients.lanes, _FEWEST_DRAWS)
        inner = Conditionals(own, form, num_draws, self.starts.seed[-1], self.journal)
        slices = Slices(inner, len(packing.positions(chosen.owners)))
        climber = Climber(slices, len(packing.positions(self.density.parameters)))
        return _Design(climber, chosen, left_out)

    def _costs_too_much(self, form: Form, chosen: roles.Roles) -> bool:
        hessians = 20 + 10 * len(self._packing.positions(chosen.hyperparameters))
        gradients = 2 * form.num_products * hessians
        time = gradients * self.gradients.cost + hessians * form.num_border**3 / 10
        return gradients > _MOST_GRADIENTS and time > _MOST_TIME

    @on_the_host()
    def __call__(self, num_starts: int | None, num_joint: int) -> Built:
        """The first `num_joint` latents get a covariance."""
        try:
            design, mode, found = self._search(num_starts)
            self.journal.announce("tracing the hyperparameters")
            return self._built(design, mode, num_joint, found)
        except _TooWild as error:
            summary = "mean-field, as the curvature changes too wildly to be followed"
            return self._mean_field(error.args, num_joint, summary)
        except OutOfTime:
            guess = self.journal.best() or (self.starts(0), np.zeros(self._packing.size))
            built = self._mean_field(guess, num_joint, "mean-field, as the time ran out")
            return built._replace(is_provisional=True)

    def _mean_field(self, guess: Guess, count: int, summary: str) -> Built:
        """The kernel's steps take it from there."""
        size = self._packing.size - len(self._packing.positions(self.density.parameters))
        point, sds = guess
        mean, sd = point[:size], np.where(sds > 0, sds, 0.1)[:size]
        moments = mean, sd, np.diag(sd[:count] ** 2), point[size:]
        return Built(
            Transport.diagonal(mean, sd), *moments, _WILD * size, summary, (), Record.none(size)
        )

    def _search(self, num_starts: int | None) -> tuple[_Design, Mode, Found[Mode]]:
        announce = self.journal.announce
        announce("compiling")
        # Away from any symmetry, where entries of the Hessian would vanish by chance.
        nudge = np.random.default_rng(0).normal(0, 0.1, self._packing.size)
        if (tamed := tame(self.gradients, self.starts(0) + nudge)) is None:
            raise NoMap("the density is not finite at the start")
        announce("finding the sparsity")
        first = tame(self.gradients, self.starts(0)) or tamed
        if not in_small_sites(self._site).all():
            # Far from the mode, rounding in large gradients would hide the weaker entries.
            held = self._coordinates(roles.candidates(self.density.description, self._structure))
            first = tamed = tame(self.gradients, held.approach(*tamed)) or tamed
        design = self._design(*tamed)
        announce("start 1")
        design, pilot = self._piloted(design, tamed, first)
        pilots = [pilot] if pilot else []

        def climb(point: np.ndarray, known: Sequence[Mode]) -> Mode | None:
            if pilots:
                return design.climber.resume(pilots.pop())
            if (
                known and has_scouts
            ):  # A start from far out can take a hundred times the first's work.
                self.gradients.limit = self.gradients.count + 2 * max(self.gradients.count, 2000)
            try:
                return design.climber(point, known)
            except OverLimit:
                return None
            finally:
                self.gradients.limit = np.inf

        def is_spent() -> bool:
            cost = self.gradients.cost + _ON_THE_HOST @ [1, self._packing.size]
            return self.gradients.count * cost > _BUDGET_FOR_STARTS

        # A mixture's later starts split its components. Any other model's are scouts.
        has_scouts = not (num_starts or self.starts.mixture)
        count, adapts = (
            num_starts or (_BEFORE_SCOUTS if has_scouts else NUM_STARTS),
            None if num_starts else is_spent,
        )
        modes, hits = search(self.starts, climb, count, adapts, announce)
        if not modes:
            raise NoMap("no start led to a mode")
        scouts, count = Scouts(design.climber, self.starts, modes, hits), sum(hits)
        if has_scouts:
            announce("other starts")
            while scouts.round() and scouts.work < 3 * _BUDGET_FOR_STARTS:
                pass
        found = Found.among(self.starts, scouts.modes, scouts.hits, count + scouts.count)
        announce("settling the best")
        design, mode = self._with_all_entries(design, found.best)
        if (climber := design.climber.calibrated(mode.at, is_a_mode=True)) is not design.climber:
            mode = climber.climb(climber.slices.fit(mode.at.hyper, mode.at), mode.axes)
        return design._replace(climber=climber), mode, found

    def _piloted(self, design: _Design, near: Guess, first: Guess) -> tuple[_Design, Slice | None]:
        """With enough draws, and the fit so far from the first start.

        If no Gaussian settles given the hyperparameters, a design without them is made at `near`.
        """
        at = design.climber.slices.start(*first, _PILOT)
        climber = design.climber.calibrated(at)
        if len(at.hyper) and not (inner := climber.slices.inner).form.num_sparse:
            gaussian = (at := climber.slices.fit(at.hyper, at, 2 * _PILOT)).sides[0]
            if gaussian.shortfall > _UNSETTLED if inner.uses_stein else gaussian.is_wild:
                design = self._design(*near, is_wild=True)
                return design._replace(climber=design.climber.calibrated(at)), None
        return design._replace(climber=climber), at

    def _with_all_entries(self, design: _Design, mode: Mode) -> tuple[_Design, Mode]:
        """Entries of the Hessian can vanish at the start, as high powers of a coefficient do."""
        inner, at = design.climber.slices.inner, mode.at.sides[0]
        if inner.form.cut or not inner.form.num_sparse:
            return design, mode
        draw = at.mean + at.precision.colour(inner.noise(2))[:1]
        if not at.precision.misses_entries(
            functools.partial(inner.coordinates.products, at.hyper, draw)
        ):
            return design, mode
        wider = self._design(inner.coordinates.join(at.hyper, draw)[0], np.minimum(mode.sd, 1))
        again = wider.climber(mode.mean)
        return (wider, again) if again else (design, mode)

    def _built(self, design: _Design, mode: Mode, count: int, found: Found[Mode]) -> Built:
        (slices, num_parameters), sizes = design.climber, self._packing.sizes
        if not (mode.sd < _UNBOUNDED).all():
            raise NoMap("the posterior has no bounded spread")
        owners = [(sizes[name], owner) for name, owner in design.roles.owners.items()]
        transport, mean, sweeps = tabulate(slices, mode, num_parameters, owners)
        if not all(np.isfinite(array).all() for array in transport):
            raise NoMap("the curvature is not finite")

        coordinates, size = slices.coordinates, self._packing.size - num_parameters
        own = slices.sds(mode.at, 64) ** 2
        units = coordinates.pull(unit_vectors(np.arange(count), self._packing.size))
        covariance = coordinates.join(0.0, mode.at.sides[0].precision.solve(units))[:, :count]
        covariance += np.diag((own * np.isin(np.arange(len(own)), coordinates.given))[:count])
        covariance += sweeps[:, :count].T @ sweeps[:, :count]
        sd = np.sqrt(own + np.sum(sweeps**2, 0))
        moments = mean[:size], sd[:size], covariance, mode.mean[size:], mode.at.sides[0].divergence
        record = found.record._replace(rivals=found.record.rivals[:, :size])
        return Built(transport, *moments, self._summary(design), found.rivals, record)

    def _summary(self, design: _Design) -> str:
        form, (hyperparameters, owners) = design.climber.slices.inner.form, design.roles
        skewed = [name for name in self._packing.shapes if name in (*hyperparameters, *owners)]
        cut = [[*self._packing.shapes][site] for site in form.cut]
        size = len(form.order)
        gaussian = f"Gaussian in {size:,} latents, with {form.num_correlations:,} correlations"
        parts = {
            "skewed in {}": skewed,
            "{}": [gaussian] if size else [],
            "some among {} are left out, as they cost too much": cut,
            "{} among them, as following those would not pay": design.left_out,
            "{} at the peak of the marginal likelihood": self.density.parameters,
        }
        return "; ".join(text.format(", ".join(names)) for text, names in parts.items() if names)
