"""A log density on flat latents, compiled for batches: its curvature, and Hamiltonian paths."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.infer.hmc_util import IntegratorState, velocity_verlet

from numpyro_yoaso.core.chunks import block_sums, total
from numpyro_yoaso.core.compat import full_precision
from numpyro_yoaso.core.staging import Compiler, Staged, replicate, stage

# Draws that are worked at once. On tall data that turns matrix-vector products into matrix ones.
LANES = 16
_LEAST_LANES, _CACHED_VALUES = 4, 2**19  # Larger arrays are bound by the speed of memory.
# Past this many values in an array, running the density costs more than compiling it twice.
_WIDE = 2**13
_MANY_POINTS = 256  # in a call, to the same effect

# From flat latents to arrays that sum to their log density.
LogDensity = Callable[[jax.Array], list[jax.Array]]


def _lanes_at_once(terms_of: Staged) -> int:
    # A design matrix takes longer to read than any of the arrays that come from it.
    if max(map(np.size, terms_of.constants), default=0) > 8 * terms_of.width:
        return LANES
    return 2 ** int(np.log2(np.clip(_CACHED_VALUES / terms_of.width, _LEAST_LANES, LANES)))


def _in_groups(fn: Callable, at_once: int, lanes: jax.Array) -> Any:
    """`fn` on the lanes, which lie last, `at_once` of them at a time."""
    if at_once == LANES:
        return fn(lanes)
    results = jax.lax.map(fn, lanes.reshape(len(lanes), LANES // at_once, at_once).swapaxes(0, 1))
    return jax.tree.map(lambda array: array.swapaxes(0, 1).reshape(array.shape[1], LANES), results)


def _floats(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.result_type(float))


def _probe_lanes(program: Staged, *inputs: jax.Array) -> Any:
    return replicate(program(*inputs), program)


class Probe:
    """The density for the host: values, gradients and Hessian-vector products, in float64.

    The points of one call share the entries at `hyper`, so what depends on those alone, such as a
    Cholesky factor, is worked out once. `log_density` takes them apart from the `rest`.

    Attributes:
        evaluations: How many gradients were taken. A product counts as two.
        largest: How many values the largest array of a call holds.
    """

    @full_precision()
    def __init__(self, call: Compiler, log_density: Callable, hyper: np.ndarray, size: int) -> None:
        self.hyper, self.rest = hyper, np.setdiff1d(np.arange(size), hyper)
        shared, own = _floats(len(hyper)), _floats(len(self.rest))
        terms_of = stage(lambda h, x: block_sums(log_density(h, x)), shared, own)

        def total_of(h: jax.Array, x: jax.Array) -> tuple[jax.Array, jax.Array]:
            terms = jax.vmap(terms_of, (None, 1), 1)(h, x)
            return terms.sum(), terms

        def gradients(h: jax.Array, x: jax.Array) -> tuple:
            (of_hyper, grad), terms = jax.grad(total_of, (0, 1), has_aux=True)(h, x)
            return terms, grad, of_hyper[:, None] * jnp.ones(x.shape[1]) / x.shape[1]

        def with_products(h: jax.Array, x: jax.Array, v: jax.Array) -> tuple:
            found, changes = jax.jvp(functools.partial(gradients, h), [x], [v])
            return *found, -changes[1]

        def at_one_point(h: jax.Array, x: jax.Array, v: jax.Array) -> list[jax.Array]:
            return [jax.vmap(lambda v: with_products(h, x, v[:, None])[-1][:, 0], 1, 1)(v)]

        self.call, self.size, self.evaluations, self.dtype = call, size, 0, own.dtype
        self._is_wide, self._at_once = terms_of.width > _WIDE, _lanes_at_once(terms_of)
        self.largest = terms_of.width * self._at_once
        lanes, one = _floats(len(self.rest), self._at_once), _floats(len(self.rest), 1)
        if self._is_wide:
            self.program = stage(at_one_point, shared, one, lanes)
        else:
            self.program = stage(with_products, shared, lanes, lanes)
        self._gradients = functools.cache(
            lambda count: stage(gradients, shared, _floats(len(self.rest), count))
        )

    def _run(self, program: Staged, hyper: np.ndarray, *rows: np.ndarray) -> list[np.ndarray]:
        """`program` on the rest of each of `rows`, in as many lanes as it has."""
        count, results, shared = len(rows[-1]), [], hyper.astype(self.dtype)
        columns = [array.T[self.rest].astype(self.dtype) for array in rows]
        widths = [v.aval.shape[1] for v in program.jaxpr.invars[-len(rows) :]]  # type: ignore[attr-defined]
        for start in range(0, count, widths[-1]):
            batch = (
                array.take(start + np.arange(width), 1, mode="clip")
                for array, width in zip(columns, widths, strict=True)
            )
            results.append(self.call(_probe_lanes, program, shared, *batch))
        return [np.concatenate(parts, 1).T[:count] for parts in zip(*results, strict=True)]

    def __call__(self, points: np.ndarray, singly: bool = False) -> tuple[np.ndarray, np.ndarray]:
        """The log density and its gradient at each row. At `hyper`, only their mean is right.

        `singly` compiles a program of one lane, for a caller that asks for many single points.
        """
        self.evaluations += len(points)
        hyper, grads = points[0, self.hyper], np.empty(points.shape)
        if self._is_wide or singly or len(points) >= _MANY_POINTS:
            found = self._run(self._gradients(1 if singly else self._at_once), hyper, points)
        else:
            found = self._run(self.program, hyper, points, np.zeros_like(points))
        terms, grads[:, self.rest], grads[:, self.hyper] = found[:3]
        return total(terms), grads

    def curvature(self, points: np.ndarray, directions: np.ndarray) -> np.ndarray:
        """Minus the Hessian of the rest, averaged over `points`, times each row of `directions`."""
        self.evaluations += 2 * len(points) * len(directions)
        sums, at_once = np.zeros(directions.shape), max(LANES, 2**22 // self.size)
        pairs = np.arange(len(points) * len(directions))
        # A wide density's products share their point, which cuts their cost to a third.
        for run in np.split(pairs, len(points)) if self._is_wide else [pairs]:
            for chosen in (run[start : start + at_once] for start in range(0, len(run), at_once)):
                point, direction = divmod(chosen, len(directions))
                given = points[point[:1] if self._is_wide else point], directions[direction]
                products = self._run(self.program, points[0, self.hyper], *given)[-1]
                for i in np.unique(point):
                    sums[direction[point == i][:, None], self.rest] += products[point == i]
        return sums / len(points)


class Phase(NamedTuple):
    """Points with their momenta. The lanes lie along the last axis."""

    position: Any
    momentum: Any
    terms: Any  # that sum to the potential energy
    grad: Any


def _follow(leapfrog: Staged, phase: Phase, mass: Any, step_size: Any, num_steps: Any) -> Phase:
    phase = jax.lax.fori_loop(0, num_steps, lambda _, p: leapfrog(p, mass, step_size), phase)
    return replicate(phase, leapfrog)


@dataclasses.dataclass(frozen=True)
class Dynamics:
    """NumPyro's leapfrog integrator, on a density seen through a map from noise.

    A step of length 0 is a plain evaluation, so a fit and its chains share one compiled program.
    """

    call: Compiler
    leapfrog: Staged

    @classmethod
    @full_precision()
    def of(
        cls, call: Compiler, log_density: LogDensity, to_latents: Callable, size: int
    ) -> "Dynamics":
        """`to_latents` gives the latents and the log determinant, with lanes last."""

        terms_of = stage(lambda z: block_sums(log_density(z)), _floats(size))

        def with_gradient(latents: jax.Array) -> tuple[jax.Array, jax.Array]:
            terms, pull = jax.vjp(jax.vmap(terms_of, 1, 1), latents)
            return terms, pull(jnp.ones_like(terms))[0]

        # Each group's gradient is taken while its arrays are at hand. A lane's terms weigh alike.
        terms_at = jax.custom_vjp(jax.vmap(terms_of, 1, 1))
        terms_at.defvjp(
            lambda latents: _in_groups(with_gradient, _lanes_at_once(terms_of), latents),
            lambda grad, weights: (grad * weights[0],),
        )

        def weighted_energy(both: tuple[jax.Array, jax.Array]) -> jax.Array:
            latents, volume = to_latents(both[0])
            terms = terms_at(latents)
            return -jnp.sum(both[1] * jnp.concatenate([terms, volume[None]]))

        # The integrator keeps one energy for all lanes. Its gradient in weights that never move
        # is each lane's terms, which the host can add in float64.
        _, update = velocity_verlet(weighted_energy, lambda mass, r: jnp.sum(r[0] ** 2 / mass) / 2)

        def leapfrog(phase: Phase, mass: jax.Array, step_size: jax.Array) -> Phase:
            ones, zeros = jnp.ones_like(phase.terms), jnp.zeros_like(phase.terms)
            old = (phase.position, ones), (phase.momentum, zeros), 0.0, (phase.grad, zeros)
            new = update(step_size, mass[:, None], IntegratorState(*old))
            return Phase(new.z[0], new.r[0], new.z_grad[1], new.z_grad[0])

        lanes = _floats(size, LANES)
        phase = Phase(lanes, lanes, _floats(len(terms_of.shapes) + 1, LANES), lanes)
        return cls(call, stage(leapfrog, phase, _floats(size), _floats(LANES)))

    def follow(self, phase: Phase, mass: Any, step_size: Any, num_steps: int) -> Phase:
        return self.call(_follow, self.leapfrog, phase, mass, step_size, np.int32(num_steps))

    def at(self, position: Any) -> Phase:
        shapes = self.leapfrog.shapes
        zeros = Phase(*(np.zeros(shape.shape, shape.dtype) for shape in shapes))
        mass, still = np.ones(len(position), shapes.grad.dtype), zeros.grad[0]
        return self.follow(zeros._replace(position=position), mass, still, 1)
