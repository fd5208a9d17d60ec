"""Chains for a fitted model: their target and map, and the values by which they are judged."""

import contextlib
import dataclasses
import functools
import math

import jax
import numpy as np
from tqdm import tqdm

from numpyro_yoaso.analysis.batches import collect, for_each_draw
from numpyro_yoaso.analysis.draws import MappedDraws
from numpyro_yoaso.analysis.fitted import Fitted
from numpyro_yoaso.chains.mixing import Mixing, mixing_of
from numpyro_yoaso.chains.rounds import Budget, Judge, Rounds
from numpyro_yoaso.core.layout import Packing, floats
from numpyro_yoaso.density.density import Arrays, Density
from numpyro_yoaso.density.gradients import Flat, Gradients
from numpyro_yoaso.density.joint import Joint

_DERIVED = 1024  # entries of a deterministic site that are judged. All of a latent's are.


class NoChains(Exception):
    """The message says why."""


def joint_for_chains(fitted: Fitted) -> Joint:
    """The model on its unconstrained latents, with the discrete ones summed out."""
    if not (draws := fitted.draws).tracked:
        raise NoChains("the model has no continuous latents")
    if fitted.traced.density.is_noisy:
        raise NoChains("the model draws noise of its own, which chains would freeze")
    if isinstance(draws, MappedDraws):
        return draws.joint
    with contextlib.suppress(ValueError):  # Their values cannot be listed.
        if not (draws.mean_field or (joint := fitted.retraced()[1]).treatment.mean_field):
            return joint
    raise NoChains("some discrete latents cannot be summed out")


def _values(density: Density, held: Arrays, inputs: Arrays) -> Arrays:
    latents = density.description.latents
    return {
        name: value if name in latents else value.ravel()[:: 1 + value.size // _DERIVED]
        for name, value in density(held | inputs)["value"].items()
    }


@dataclasses.dataclass(frozen=True)
class Refinement:
    """The chains get their map from the density, whoever fitted the guide."""

    fitted: Fitted
    joint: Joint
    packing: Packing
    gradients: Gradients

    @classmethod
    def of(cls, fitted: Fitted) -> Refinement:
        draws, joint = fitted.draws, joint_for_chains(fitted)
        if isinstance(draws, MappedDraws):
            return cls(fitted, joint, draws.packing, draws.gradients)
        sites = fitted.traced.description.of_kind("continuous")
        packing = Packing.of({name: site.free_shape for name, site in sites.items()})
        return cls(fitted, joint, packing, Gradients(fitted.call, Flat(joint, {}, packing)))

    @property
    def has_own_map(self) -> bool:
        """Whether the fit has taken hundreds of gradients on all the rows already."""
        return isinstance(self.fitted.draws, MappedDraws) and self.fitted.draws.map is not None

    @functools.cached_property
    def _judge(self) -> Judge:
        """It looks at what `az.summary` will: the latents' values, and the deterministic sites."""
        density, packing = self.joint.density, self.packing
        discrete, causes = density.description.of_kind("discrete"), density.causes("value")
        derived = density.description.of_kind("deterministic")
        names = [
            *packing.shapes,
            *(n for n in derived if causes[n] and not causes[n] & {*discrete}),
        ]
        part = density.only("value", of=names)
        one = jax.tree_util.Partial(_values, part, self.fitted.draws.held)
        like = {name: floats(*shape) for name, shape in packing.items}
        program = for_each_draw(self.fitted.call, one, part.program.width, like)

        def judge(latents: np.ndarray) -> dict[str, Mixing]:
            *shape, size = latents.shape
            chunks = program(packing.split(latents.reshape(-1, size)))
            values = collect(chunks, math.prod(shape), tqdm(disable=True))
            return mixing_of({n: values[n].reshape(*shape, -1) for n in names if values[n].size})

        return judge

    def rounds(self, budget: Budget) -> Rounds:
        tracked, entries = self.fitted.draws.tracked, self.packing.entries
        watched = np.concatenate([entries[name].ravel()[at] for name, at in tracked.items()])
        return Rounds(self._judge, watched, budget)
