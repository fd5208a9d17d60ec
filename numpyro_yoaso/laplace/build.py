"""The default guide's warm-up: from a model's density to a transport map."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import biject_to, constraints
from numpyro.infer import init_to_uniform
from threadpoolctl import threadpool_limits

from numpyro_yoaso.core.keys import words_of
from numpyro_yoaso.core.staging import Staged, stage
from numpyro_yoaso.density.priors import prior_start
from numpyro_yoaso.density.structure import Structure, find_structure
from numpyro_yoaso.guides.gaussian import Affine, Gaussian, numbered, split
from numpyro_yoaso.guides.reading import Reading
from numpyro_yoaso.guides.transported import Transported
from numpyro_yoaso.laplace.conditional import Conditional, Conditionals, mirrored_noise
from numpyro_yoaso.laplace.nested import NotNested, build_transport
from numpyro_yoaso.laplace.pattern import unit_vectors
from numpyro_yoaso.laplace.peaks import Peaks
from numpyro_yoaso.laplace.precision import Form
from numpyro_yoaso.laplace.probe import Probe
from numpyro_yoaso.svi.parts import Parts
from numpyro_yoaso.svi.whitened import Modes, find_modes, tame

# Values in one array. A user who subsamples may be doing so to save memory.
_LARGEST_FOR_SUBSAMPLED = 2**26


class NoTransport(Exception):
    """No map could be made. The message says why."""


class Found(NamedTuple):
    transported: Transported
    summary: str
    rivals: tuple[str, ...]


@dataclasses.dataclass
class WarmUp:
    """Finds a model's modes from several starts, and makes a map of the best.

    Attributes:
        may_adapt: Whether the number of starts may follow what they find and what they cost.
        evaluations: How many gradients it has taken.
    """

    parts: Parts
    rng_key: jax.Array
    init_params: dict | None
    num_starts: int
    may_adapt: bool
    announce: Callable[[str], None]
    evaluations: int = 0

    def __call__(self, reading: Reading) -> Found:
        gaussian = reading.gaussian
        self.announce("compiling")
        starts = _Starts(self.parts, reading, self.rng_key, self.init_params)
        # The matrices are small, and BLAS threads that wait for more would starve XLA's.
        with np.errstate(all="ignore"), threadpool_limits(1, "blas"):
            if reading.angles:
                reading = self._turn(reading, starts)
                starts = functools.partial(_facing_forward, reading, starts)  # type: ignore[assignment]
            inner, structure, modes = self._modes(reading, starts)
            if not gaussian.apart and _is_walled_in(inner, modes.best.at):
                raise NoTransport("the density ends near its mode")
            self.announce("tracing the hyperparameters")
            transport, mean, sweeps = build_transport(inner, modes.best)
            if not all(np.isfinite(array).all() for array in transport):
                raise NoTransport("the curvature is not finite")
            reference = _reference(inner, modes, mean, sweeps, gaussian)
        self.evaluations += inner.probe.evaluations
        transported = Transported(reference, transport, None, reading.turns)
        arrays = jax.tree.map(lambda a: np.asarray(a, inner.probe.dtype, order="C"), transported)
        disputed = split(modes.disputed, gaussian.shapes)
        rivals = tuple(n for n, part in disputed.items() if part.any())
        return Found(jax.device_put(arrays), _summary(reading, structure, inner.form), rivals)

    def _turn(self, reading: Reading, starts: Callable) -> Reading:
        """With each circle's cut opposite its angle's mode."""
        inner, _, modes = self._modes(reading, starts)
        self.evaluations += inner.probe.evaluations
        at, to_angle = modes.best.at, biject_to(constraints.circular)
        mode = split(inner.join(at.hyper, at.mean[None])[0], reading.gaussian.shapes)
        return dataclasses.replace(reading, turns={n: to_angle(mode[n]) for n in reading.angles})

    def _modes(self, reading: Reading, starts: Callable) -> tuple[Conditionals, Structure, Modes]:
        gaussian, rng = reading.gaussian, np.random.default_rng(0)
        found = find_structure(gaussian.sites, reading.terms_of)
        site = np.repeat(range(len(gaussian.shapes)), [*map(math.prod, gaussian.shapes.values())])
        preferred = found.hyperparameters
        if reading.is_mixture:  # The rows pin down all but the scales of other latents' priors.
            of_priors = find_structure(gaussian.sites, reading.prior_terms_of).multipliers
            preferred = tuple(name for name in preferred if name in of_priors)
        for names in dict.fromkeys([preferred, ()]):
            structure = found._replace(hyperparameters=names)
            inner = _conditionals(self._probe(reading, structure), gaussian, structure)
            # Away from any symmetry, where entries of the Hessian would vanish by chance.
            if (point := tame(inner.probe, starts(0) + rng.normal(0, 0.1, gaussian.size))) is None:
                raise NoTransport("the density is not finite at the start")
            self.announce("finding the sparsity")
            form = Form.find(functools.partial(inner.product_at, point[None]), site[inner.rest])
            if form is None:
                raise NoTransport("a large site is densely correlated")
            if structure.multipliers & {[*gaussian.shapes][site] for site in form.cut}:
                raise NoTransport("large crossed sites multiply each other")
            inner.form = form
            with contextlib.suppress(NotNested):
                modes = self._search(reading, inner, starts)
                modes = modes and self._with_all_entries(inner, modes, site[inner.rest])
                if modes:
                    return inner, structure, modes
            self.evaluations += inner.probe.evaluations
        raise NoTransport("no start led to a mode")

    def _search(self, reading: Reading, inner: Conditionals, starts: Callable) -> Modes | None:
        adapts = self.may_adapt and self.num_starts > 1
        if not reading.is_mixture:
            return find_modes(inner, starts, self.num_starts, adapts, self.announce)
        num_rows = self.parts.count_rows(reading.description)
        peaks = Peaks(inner.probe, reading, num_rows, starts, self.announce)
        rng = np.random.default_rng(words_of(self.rng_key))
        highest = peaks.highest(self.num_starts, adapts, rng)
        return self._mode_near(inner, *highest) if highest else None

    def _mode_near(
        self, inner: Conditionals, point: np.ndarray, disputed: np.ndarray
    ) -> Modes | None:
        modes = find_modes(inner, lambda _: point, 1, False, self.announce)
        return modes and modes._replace(disputed=disputed)

    def _with_all_entries(
        self, inner: Conditionals, modes: Modes, site: np.ndarray
    ) -> Modes | None:
        """Entries of the Hessian can underflow at the start, as powers of a coefficient do."""
        at = modes.best.at
        draw = inner.join(at.hyper, at.mean + at.precision.colour(mirrored_noise(2, len(site))[:1]))
        product = functools.partial(inner.product_at, draw)
        if not (inner.form.misses_entries(product) and (wider := Form.find(product, site))):
            return modes
        inner.form = wider
        return self._mode_near(inner, inner.join(at.hyper, at.mean[None])[0], modes.disputed)

    def _probe(self, reading: Reading, structure: Structure) -> Probe:
        shapes, entries = reading.gaussian.shapes, numbered(reading.gaussian.shapes)
        shared = {name: shapes[name] for name in shapes if name in structure.hyperparameters}
        own = {name: shape for name, shape in shapes.items() if name not in shared}
        hyper = np.concatenate([np.zeros(0, int), *(entries[name].ravel() for name in shared)])

        def log_density(h: jax.Array, x: jax.Array) -> list[jax.Array]:
            return reading.terms_of(split(h, shared) | split(x, own))

        try:
            probe = Probe(self.parts.call, log_density, hyper, reading.gaussian.size)
        except (TypeError, ValueError, NotImplementedError):
            raise NoTransport("the model has no second derivative") from None
        if reading.description.subsampled and probe.largest > _LARGEST_FOR_SUBSAMPLED:
            raise NoTransport("all the rows at once need too much memory")
        self.parts.check_integers(probe.program)
        return probe


def _is_walled_in(inner: Conditionals, at: Conditional) -> bool:
    """Fixed draws stop dead at a wall, where single steps would feel their way along it."""
    draws = at.mean + at.precision.colour(1.5 * mirrored_noise(32, len(inner.rest)))
    return not np.isfinite(inner.probe(inner.join(at.hyper, draws))[0]).all()


def _facing_forward(reading: Reading, starts: Callable, number: int) -> np.ndarray:
    """The first start has each angle at its mode."""
    point, entries = starts(number), numbered(reading.gaussian.shapes)
    for name in () if number else reading.angles:
        point[entries[name]] = 0
    return point


def _conditionals(probe: Probe, gaussian: Gaussian, structure: Structure) -> Conditionals:
    entries, rest = numbered(gaussian.shapes), probe.rest
    previous = np.full(gaussian.size, -1)
    for name, axis in structure.walks.items():
        walk = np.moveaxis(entries[name], axis, 0)
        previous[walk[1:]] = np.searchsorted(rest, walk[:-1])
    return Conditionals(probe, previous[rest])


@dataclasses.dataclass
class _Starts:
    """Start 0 is the user's, or the middle of the priors. Later ones are draws, or as NumPyro's."""

    parts: Parts
    reading: Reading
    rng_key: jax.Array
    init_params: dict | None

    @functools.cached_property
    def _from_prior(self) -> Staged:
        gaussian, run = self.reading.gaussian, self.reading.run
        return stage(
            lambda noise: gaussian.flatten(prior_start(run, split(noise, gaussian.shapes))),
            jax.ShapeDtypeStruct((gaussian.size,), jnp.result_type(float)),
        )

    def __call__(self, number: int) -> np.ndarray:
        gaussian, strategy = self.reading.gaussian, self.parts.guide.init_loc_fn
        # In mirrored pairs, so that a mode's reflection is found too.
        pair, sign = (number + 1) // 2, (-1) ** number
        rng = np.random.default_rng([*words_of(self.rng_key), pair])
        if pair and pair % 2 == 0:
            return sign * rng.uniform(-2, 2, gaussian.size)
        if number == 0 and strategy is not init_to_uniform:
            trace = self.reading.run.find_start(strategy, self.rng_key)
            point = np.array(gaussian.flatten(gaussian.start_from(trace)), float)
        else:
            noise = sign * rng.normal(0, 1 if number else 0.01, gaussian.size)
            noise = noise.astype(self._from_prior.shapes.dtype)
            point = np.array(
                self.parts.call(Staged.__call__, self._from_prior, noise, work=0), float
            )
        for name, entries in numbered(gaussian.loc_shapes).items():
            if number == 0 and name in (self.init_params or {}):
                point[entries] = self.init_params[name]  # type: ignore[index]
        return point


def _reference(
    inner: Conditionals, modes: Modes, mean: np.ndarray, sweeps: np.ndarray, gaussian: Gaussian
) -> Affine:
    """A Gaussian with about the latents' moments."""
    at = modes.best.at
    count = sum(map(math.prod, gaussian.joint.values()))
    units = unit_vectors(np.arange(count), gaussian.size)
    given = inner.join(0.0, at.precision.solve(inner.pull(units)))[:, :count]
    covariance = given + sweeps[:, :count].T @ sweeps[:, :count]
    draws = inner.join(0.0, at.precision.colour(mirrored_noise(64, len(inner.rest))))
    variances = draws.var(0) + np.sum(sweeps**2, 0)
    if not (variances < 1e30).all():
        raise NoTransport("the posterior has no bounded spread")
    tril = np.linalg.cholesky(covariance + 1e-9 * np.diag(covariance.diagonal() + 1e-30))
    return Affine(mean, tril, np.sqrt(variances[count:]))


def _summary(reading: Reading, structure: Structure, form: Form) -> str:
    names = [*reading.gaussian.shapes]
    size, entries = len(form.elimination.order), len(form.elimination.later)
    parts = [f"skewed in {', '.join(structure.hyperparameters)}"] * bool(structure.hyperparameters)
    parts += [f"Gaussian in {size:,} latents, with {entries:,} correlations"] * bool(size)
    if form.cut:
        cut = ", ".join(names[site] for site in form.cut)
        parts.append(f"some among {cut} are left out, as they cost too much")
    return "; ".join([*parts, *(group.summary for group in reading.groups)])
