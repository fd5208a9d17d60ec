"""A log density on flat latents, compiled for batches: its curvature, and Hamiltonian paths."""

import dataclasses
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

# From flat latents to arrays that sum to their log density.
LogDensity = Callable[[jax.Array], list[jax.Array]]


def _across_lanes(fn: Callable, width: int, *batches: jax.Array) -> Any:
    """`fn` on each column of `batches`, as many at once as arrays of `width` values allow."""
    at_once = 2 ** int(np.log2(np.clip(_CACHED_VALUES / width, _LEAST_LANES, LANES)))
    each = jax.vmap(fn, 1, 1)  # With the lanes last, indexing copies whole rows.
    if at_once == LANES:
        return each(*batches)
    parts = [batch.reshape(len(batch), -1, at_once).swapaxes(0, 1) for batch in batches]
    results = jax.lax.map(lambda part: each(*part), parts)
    return jax.tree.map(lambda array: array.swapaxes(0, 1).reshape(-1, LANES), results)


def _floats(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.result_type(float))


def _probe_lanes(one: Staged, points: jax.Array, directions: jax.Array) -> Any:
    return replicate(_across_lanes(one, one.width, points, directions), one)


class Probe:
    """The density for the host: values, gradients and Hessian-vector products, in float64.

    Attributes:
        evaluations: How many gradients were taken. A product counts as two.
    """

    @full_precision()
    def __init__(self, call: Compiler, log_density: LogDensity, size: int) -> None:
        def with_terms(z: jax.Array) -> tuple[jax.Array, jax.Array]:
            terms = block_sums(log_density(z))
            return terms.sum(), terms

        def probe(z: jax.Array, v: jax.Array) -> tuple:
            grad, product, terms = jax.jvp(jax.grad(with_terms, has_aux=True), [z], [v], True)
            return terms, grad, -product

        self.call, self.size, self.evaluations = call, size, 0
        self.program = stage(probe, _floats(size), _floats(size))
        self.dtype = self.program.shapes[1].dtype

    def _batches(self, points: np.ndarray, directions: np.ndarray) -> list[list]:
        count, results = len(points), []
        for start in range(0, count, LANES):
            rows = np.minimum(start + np.arange(LANES), count - 1)
            batch = (
                np.ascontiguousarray(array[rows].T, self.dtype) for array in (points, directions)
            )
            results.append(self.call(_probe_lanes, self.program, *batch))
        return [[np.asarray(array).T for array in result] for result in results]

    def __call__(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The log density and its gradient at each row."""
        self.evaluations += len(points)
        batches = self._batches(points, np.zeros_like(points))
        terms, grads = (np.concatenate([b[i] for b in batches])[: len(points)] for i in (0, 1))
        return total(terms), grads.astype(float)

    def curvature(self, points: np.ndarray, directions: np.ndarray) -> np.ndarray:
        """Minus the Hessian, averaged over `points`, times each row of `directions`."""
        self.evaluations += 2 * len(points) * len(directions)
        sums, at_once = np.zeros(directions.shape), max(LANES, 2**22 // self.size)
        pairs = np.arange(len(points) * len(directions))
        for chosen in (pairs[start : start + at_once] for start in range(0, len(pairs), at_once)):
            point, direction = divmod(chosen, len(directions))
            batches = self._batches(points[point], directions[direction])
            products = np.concatenate([batch[2] for batch in batches])[: len(chosen)]
            for i in np.unique(point):
                sums[direction[point == i]] += products[point == i]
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

        def weighted_energy(both: tuple[jax.Array, jax.Array]) -> jax.Array:
            latents, volume = to_latents(both[0])
            terms = _across_lanes(terms_of, terms_of.width, latents)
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
