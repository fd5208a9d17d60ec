"""Whether a model's own parameters are where the marginal likelihood peaks, after a bare `run`."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import biject_to, constraints
from numpyro.primitives import Messenger
from scipy.special import logsumexp, softmax

from numpyro_yoaso.analysis.batches import each_draw
from numpyro_yoaso.analysis.draws import MappedDraws
from numpyro_yoaso.analysis.fitted import Fitted
from numpyro_yoaso.analysis.importance import affordable_draws
from numpyro_yoaso.core.chunks import block_sums, total
from numpyro_yoaso.core.compat import Message
from numpyro_yoaso.core.layout import Layout, floats
from numpyro_yoaso.core.staging import Staged, shapes_of, stage
from numpyro_yoaso.density.density import Arrays, trace_density
from numpyro_yoaso.density.joint import Joint

if TYPE_CHECKING:
    from numpyro_yoaso.analysis.posterior import Posterior

_TOLERANCE = 0.15, 0.002  # nats, and more for each value
_LENGTHS = 16


class _Nudged(Messenger):
    """Moves each parameter on its unconstrained scale."""

    def __init__(self, fn: Callable, nudges: Arrays) -> None:
        super().__init__(fn)
        self.nudges = nudges

    def postprocess_message(self, msg: Message) -> None:
        if msg["type"] == "param" and (nudge := self.nudges.get(msg["name"])) is not None:
            transform = biject_to(msg["kwargs"].get("constraint", constraints.real))

            def moved(value: jax.Array, by: jax.Array) -> jax.Array:
                free = transform.inv(value)
                return transform(free + by.ravel()[: jnp.size(free)].reshape(jnp.shape(free)))

            msg["value"] = jax.tree.map(moved, msg["value"], nudge)


def _at(
    program: Staged, nudge: jax.Array, _: jax.Array, inputs: Arrays
) -> tuple[jax.Array, jax.Array]:
    terms, pull = jax.vjp(lambda own: program(own, inputs), nudge)
    return terms, pull(jnp.ones_like(terms))[0]


def are_at_their_best(fitted: Fitted, found: Posterior, rng_key: jax.Array) -> bool:
    """Half of the posterior's draws give a direction, and the other half weigh steps along it."""
    draws, run = fitted.draws, fitted.traced.run
    layout = Layout.of({n: fitted.params[n] for n in fitted.traced.description.names_of("param")})
    joint, count = draws.joint, min(affordable_draws(draws), 1000)
    if found.chains and found.chains.draws and found.packing:
        joint = joint if isinstance(draws, MappedDraws) else fitted.retraced()[1]
        inputs = found.packing.split(np.concatenate(found.chains.draws.latents)[:: 1000 // count])
        given = None
    else:
        inputs = jax.tree.map(
            lambda *own: np.concatenate(own), *draws.inputs(rng_key, np.arange(count))
        )
        given = (
            None
            if isinstance(draws, MappedDraws)
            else shapes_of(jax.tree.map(lambda a: a[0], inputs))
        )

    def terms(nudge: jax.Array, one: Arrays) -> jax.Array:
        nudged = run.but(model=_Nudged(run.model, layout.unflatten(nudge)))
        own = Joint(trace_density(nudged, given=given).density, joint.treatment)
        return block_sums(own.terms(draws.held | one))

    program = stage(terms, floats(layout.size), jax.tree.map(lambda a: a[0], inputs))

    def evaluate(nudge: np.ndarray, half: int) -> tuple[np.ndarray, np.ndarray]:
        one = jax.tree_util.Partial(_at, program, nudge.astype(layout.dtype))
        rows = {name: np.array_split(values, 2)[half] for name, values in inputs.items()}
        chunks = [
            (total(t), g.sum(0))
            for t, g in each_draw(
                fitted.call,
                one,
                max(program.width, layout.size),
                [(np.zeros(len(next(iter(rows.values()), [0]))), rows)],
            )
        ]
        heights = np.concatenate([own for own, _ in chunks])
        return heights, np.sum([own for _, own in chunks], 0) / len(heights)

    zeros, tolerance = np.zeros(layout.size), np.dot(_TOLERANCE, [1, layout.size])
    slope, before = evaluate(zeros, 0)[1], evaluate(zeros, 1)[0]
    step = tolerance * slope / (slope @ slope + 1e-30)
    for _ in range(_LENGTHS):
        changes = evaluate(step := 1.5 * step, 1)[0] - before
        gain, shares = logsumexp(changes) - np.log(len(changes)), softmax(changes)
        error = np.sqrt(max(shares @ shares - 1 / len(shares), 0))
        if gain - 3 * error > tolerance:
            return False
        if not gain > 0 or error > 0.2:
            break
    return True
