"""A model traced once. Every program that reads the model is derived from that trace."""

import contextlib
import dataclasses
from collections.abc import Collection, Mapping
from typing import Any, Literal, NamedTuple, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from numpyro.distributions import biject_to, constraints

from numpyro_yoaso.core import keys
from numpyro_yoaso.core.compat import Message, validating_on_the_host
from numpyro_yoaso.core.jaxprs import sources
from numpyro_yoaso.core.staging import Staged, stage
from numpyro_yoaso.density import sites
from numpyro_yoaso.density.description import Description, describe
from numpyro_yoaso.density.inputs import INPUT, Inputs, from_inputs, turn_of
from numpyro_yoaso.density.replicas import replicate
from numpyro_yoaso.density.runs import ModelRun

SEED = np.zeros(2, np.uint32)
# What a trace says of each site that has it.
Quantity = Literal[
    "value",
    "log_prob",  # entry by entry, and unscaled
    "scale",
    "mask",
    "volume",  # what a latent's unconstrained form adds to the log density
    "free",  # the unconstrained form of a latent that is given by value
    "lowest",  # of a discrete latent's values, like the next
    "highest",
    "middle",  # of an input's prior given the earlier ones, like the next
    "spread",
    "replica",  # a new draw of an observed site
]
Arrays = dict[str, jax.Array]
Outputs = dict[Quantity, Arrays]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Density:
    """From a model's inputs and a seed to the quantities of its sites.

    As a pytree its leaves are the model's numbers, so compiled code is keyed on all the rest.

    Attributes:
        inputs: Their names, shapes and types.
    """

    program: Staged
    description: Description = dataclasses.field(metadata={"static": True})
    inputs: tuple[tuple[str, jax.ShapeDtypeStruct], ...] = dataclasses.field(
        metadata={"static": True}
    )

    def __call__(self, inputs: Mapping[str, ArrayLike], seed: ArrayLike = SEED) -> Outputs:
        """Any input that is left out is 0."""
        values = [inputs.get(name, np.zeros(like.shape)) for name, like in self.inputs]
        arrays = (
            jnp.asarray(value, like.dtype).reshape(like.shape or 1)
            for value, (_, like) in zip(values, self.inputs, strict=True)
        )
        return self.program(*arrays, seed)

    @property
    def shapes(self) -> dict[Quantity, dict[str, jax.ShapeDtypeStruct]]:
        return self.program.shapes

    def only(self, *quantities: Quantity, of: Collection[str] | None = None) -> Density:
        """The part that gives these quantities, of these sites or of all."""

        def choose(outputs: dict[Quantity, dict[str, Any]]) -> dict[Quantity, dict[str, Any]]:
            return {
                quantity: {n: v for n, v in outputs[quantity].items() if of is None or n in of}
                for quantity in quantities
            }

        return dataclasses.replace(self, program=self.program.only(choose))

    def labels(self, names: Collection[str] | None = None) -> list[frozenset[str]]:
        """For `sources`: these inputs, or all, are each labelled with their name."""
        own = [frozenset([n] * (names is None or n in names)) for n, _ in self.inputs]
        return [*[frozenset[str]()] * len(self.program.constants), *own, frozenset()]

    def causes(self, quantity: Quantity) -> dict[str, frozenset[str]]:
        """By site, the inputs that this quantity depends on."""
        part = self.only(quantity)
        found = sources(part.program.jaxpr, part.labels())
        return jax.tree.unflatten(jax.tree.structure(part.shapes), found)[quantity]

    @property
    def is_noisy(self) -> bool:
        """Whether a log density changes with the model's own random numbers, as under dropout."""
        part = self.only("log_prob")
        return any(sources(part.program.jaxpr, [*part.labels(())[:-1], frozenset(["seed"])]))

    @property
    def parameters(self) -> list[str]:
        """The `param` sites that are inputs."""
        return [name for name, _ in self.inputs if self.description.others.get(name) == "param"]


class Traced(NamedTuple):
    """A density, and what was seen on the way to it.

    Attributes:
        known: The quantities that were never traced, in the user's own precision.
        has_all_rows: False for a model that runs only on a minibatch.
        unsampled: By observed site, why NumPyro cannot draw from it, if it was asked to.
    """

    run: ModelRun
    density: Density
    known: dict[Quantity, dict[str, Any]]
    has_all_rows: bool
    unsampled: dict[str, str]

    @property
    def description(self) -> Description:
        return self.density.description


def trace_density(
    run: ModelRun,
    *,
    given: Mapping[str, jax.ShapeDtypeStruct] | None = None,
    all_rows: bool = True,
    frees_parameters: bool = False,
    places: bool = False,
    replicates: bool = False,
) -> Traced:
    """Run the model once, abstractly.

    Args:
        run: The model and its arguments.
        given: The latents that are inputs by value, and not unconstrained or summed out.
        all_rows: Whether to lift subsampling, where the model allows.
        frees_parameters: Whether small parameters are inputs.
        places: Whether the priors say where they lie.
        replicates: Whether observed sites are drawn anew.
    """
    inputs = Inputs(given or {}, frees_parameters, all_rows)
    known: dict[Quantity, dict[str, Any]] = {"value": {}, "mask": {}, "lowest": {}, "highest": {}}
    names: dict[str, str] = {}
    descriptions, unsampled = [], {}

    def quantities(seed: jax.Array) -> Outputs:
        model_key, replica_key = (keys.point_key(keys.reseed(seed, i), 0, "iid") for i in (0, 1))
        trace = run.but(model=from_inputs(run.model, inputs)).trace(model_key)
        descriptions.append(description := describe(trace, inputs.batches))
        outputs: dict[Quantity, dict[str, Any]] = {q: {} for q in get_args(Quantity)}
        for name, (start, value) in inputs.parameters.items():
            names[name], outputs["value"][name] = name, value
            outputs["middle"][name], outputs["spread"][name] = start, 0.0
        for number, (name, described) in enumerate(description.sites.items()):
            site = trace[name]
            found: dict[Quantity, Any] = (
                _read(site) if site["type"] == "sample" else {"value": site["value"]}
            )
            if name in description.latents:
                names[own := site["infer"][INPUT]] = name
                if turn_of(own) in inputs.shapes:
                    names[turn_of(own)] = turn_of(name)
                if described.kind == "continuous":
                    found |= _read_continuous(site, inputs, places)
            elif replicates and described.kind == "observed":
                try:
                    found["replica"] = replicate(site, jax.random.fold_in(replica_key, number))
                except Exception as error:  # A distribution needs no more than its log_prob.
                    unsampled[name] = repr(error)
            for quantity, value in found.items():
                if quantity in known and not isinstance(value, jax.core.Tracer):
                    known[quantity][name] = value
                    if quantity == "value" and site.get("is_observed"):
                        continue
                outputs[quantity][name] = value
        return outputs

    try:
        with validating_on_the_host():
            program = stage(quantities, SEED)
    except TypeError, ValueError, AssertionError:
        if not inputs.batches:
            raise
        options = {"frees_parameters": frees_parameters, "places": places, "replicates": replicates}
        return trace_density(run, given=given, all_rows=False, **options)

    program = program.taking([inputs.stand_ins[own] for own in names])
    shapes = tuple((name, inputs.shapes[own]) for own, name in names.items())
    has_all_rows = descriptions[0].subsampled.keys() <= inputs.batches.keys()
    return Traced(run, Density(program, descriptions[0], shapes), known, has_all_rows, unsampled)


def _read(site: Message) -> dict[Quantity, Any]:
    found: dict[Quantity, Any] = {"value": site["value"]}
    found["log_prob"] = sites.log_prob_or_impossible(site)
    if site["scale"] is not None:
        found["scale"] = jnp.asarray(site["scale"])
    if (mask := sites.effective_mask(site["fn"])) is not True:
        found["mask"] = mask
    if sites.is_discrete_latent(site) and (bounds := sites.bounds_of(site)):
        found["lowest"], found["highest"] = bounds
    return found


def _read_continuous(site: Message, inputs: Inputs, places: bool) -> dict[Quantity, Any]:
    fn, name = site["fn"], site["infer"][INPUT]
    transform = biject_to(fn.support)
    if name in inputs.given:
        return {"free": transform.inv(site["value"])}
    free = inputs.take(name)
    found: dict[Quantity, Any] = {"volume": sites.log_volume(transform, free, fn.event_dim)}
    if places:
        # This needs no sampler, which would be slow to compile and which a flat prior lacks.
        base, middle = sites.base_distribution(fn), 0.0
        if base.support is constraints.real and hasattr(base, "loc"):
            middle, found["spread"] = base.loc, getattr(base, "scale", 1.0)
        else:
            with contextlib.suppress(NotImplementedError, AttributeError, ValueError, TypeError):
                middle = transform.inv(jnp.broadcast_to(base.mean, jnp.shape(site["value"])))
        found["middle"] = middle
    return found
