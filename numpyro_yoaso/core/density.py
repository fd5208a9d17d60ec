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

# From flat latents to arrays that sum to their log density.
LogDensity = Callable[[jax.Array], list[jax.Array]]


def _in_groups(fn: Callable, terms_of: Staged, *batches: jax.Array) -> Any:
    """`fn` on the lanes, which lie last, in as many groups as suit the density's size."""
    at_once = 2 ** int(np.log2(np.clip(_CACHED_VALUES / terms_of.width, _LEAST_LANES, LANES)))
    # A design matrix takes longer to read than any of the arrays that come from it.
    if at_once == LANES or max(map(np.size, terms_of.constants), default=0) > 8 * terms_of.width:
        return fn(*batches)
    parts = [
        batch.reshape(len(batch), LANES // at_once, at_once).swapaxes(0, 1) for batch in batches
    ]
    results = jax.lax.map(lambda part: fn(*part), parts)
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
    """

    @full_precision()
    def __init__(self, call: Compiler, log_density: Callable, hyper: np.ndarray, size: int) -> None:
        self.hyper, self.rest = hyper, np.setdiff1d(np.arange(size), hyper)
        shared, own = _floats(len(hyper)), _floats(len(self.rest))
        terms_of = stage(lambda h, x: block_sums(log_density(h, x)), shared, own)

        def total_of(h: jax.Array, x: jax.Array) -> tuple[jax.Array, jax.Array]:
            terms = jax.vmap(terms_of, (None, 1), 1)(h, x)
            return terms.sum(), terms

        def group(h: jax.Array, x: jax.Array, v: jax.Array) -> tuple:
            gradients = functools.partial(jax.grad(total_of, (0, 1), has_aux=True), h)
            (of_hyper, grad), (_, product), terms = jax.jvp(gradients, [x], [v], has_aux=True)
            return terms, grad, -product, of_hyper[:, None] * jnp.ones(x.shape[1]) / x.shape[1]

        def probe(h: jax.Array, *batches: jax.Array) -> tuple:
            return _in_groups(functools.partial(group, h), terms_of, *batches)

        lanes = _floats(len(self.rest), LANES)
        self.call, self.size, self.evaluations = call, size, 0
        self.program, self.dtype = stage(probe, shared, lanes, lanes), lanes.dtype

    def _batches(self, points: np.ndarray, directions: np.ndarray) -> list[list]:
        count, results, shared = len(points), [], points[0, self.hyper].astype(self.dtype)
        points, directions = (
            array.T[self.rest].astype(self.dtype) for array in (points, directions)
        )
        for start in range(0, count, LANES):
            lanes = np.minimum(start + np.arange(LANES), count - 1)
            batch = (array.take(lanes, 1) for array in (points, directions))
            results.append(self.call(_probe_lanes, self.program, shared, *batch))
        return [[np.asarray(array).T for array in result] for result in results]

    def __call__(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The log density and its gradient at each row. At `hyper`, only their mean is right."""
        self.evaluations += len(points)
        batches, grads = self._batches(points, np.zeros_like(points)), np.empty(points.shape)
        terms, grads[:, self.rest], grads[:, self.hyper] = (
            np.concatenate([batch[i] for batch in batches])[: len(points)] for i in (0, 1, 3)
        )
        return total(terms), grads

    def curvature(self, points: np.ndarray, directions: np.ndarray) -> np.ndarray:
        """Minus the Hessian of the rest, averaged over `points`, times each row of `directions`."""
        self.evaluations += 2 * len(points) * len(directions)
        sums, at_once = np.zeros(directions.shape), max(LANES, 2**22 // self.size)
        pairs = np.arange(len(points) * len(directions))
        for chosen in (pairs[start : start + at_once] for start in range(0, len(pairs), at_once)):
            point, direction = divmod(chosen, len(directions))
            batches = self._batches(points[point], directions[direction])
            products = np.concatenate([batch[2] for batch in batches])[: len(chosen)]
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
            lambda latents: _in_groups(with_gradient, terms_of, latents),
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
