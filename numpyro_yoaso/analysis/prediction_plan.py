"""A model on new inputs, at stored draws."""

import dataclasses
import zlib

import jax
import jax.numpy as jnp
import numpy as np

from numpyro_yoaso.analysis.fates import Fates
from numpyro_yoaso.analysis.observations import Factors, likelihood_terms, with_data
from numpyro_yoaso.analysis.quantities import Wanted, of_a_draw
from numpyro_yoaso.core import keys
from numpyro_yoaso.core.compat import Message, is_stacked, scan_index
from numpyro_yoaso.core.staging import Compiler
from numpyro_yoaso.density.density import Arrays, Traced, trace_density
from numpyro_yoaso.density.joint import Joint, Treatment
from numpyro_yoaso.density.replicas import replicate
from numpyro_yoaso.density.sites import Trace, is_latent


@dataclasses.dataclass(frozen=True)
class Prediction:
    """A draw's seeds are one of its own for these arguments, and one that all calls share.

    Attributes:
        scored: The model given all its latents but the labels that new outcomes tell of. None if
            there are no such outcomes.
        terms: By outcome that has data, the sites that add up to its log density.
    """

    traced: Traced
    fates: Fates
    scored: Joint | None
    terms: dict[str, tuple[str, ...]]

    @classmethod
    def plan(cls, call: Compiler, traced: Traced, fates: Fates, factors: Factors) -> Prediction:
        description, scored = traced.description, None
        is_strict = bool(description.of_kind("observed"))
        if terms := with_data(traced, likelihood_terms(description, factors, is_strict)):
            labels = description.of_kind("discrete").keys() & fates.redrawn
            shapes = traced.density.shapes["value"]
            given = {name: shapes[name] for name in description.latents if name not in labels}
            own = trace_density(traced.run, given=given)
            scored = Joint(own.density, Treatment.of(call, own, given))
            if inexact := scored.treatment.mean_field:
                raise ValueError(
                    f"The rows of {[*inexact]} interact, so they cannot be drawn given the new "
                    "outcomes. Leave the outcomes out."
                )
        return cls(traced, fates, scored, terms)

    def _is_of_groups(self, name: str) -> bool:
        """A new group is the same in every batch of rows. All else gets new noise in each."""
        sites = self.traced.description.sites
        rows = [sites[outcome] for outcome in self.fates.outcomes]
        plates, shape = sites[name].plates, sites[name].shape
        return not any(
            site.plates <= plates if site.plates and plates else {*site.shape[:1]} & {*shape}
            for site in rows
        )

    def trace(self, seeds: jax.Array, stored: Arrays) -> Trace:
        """A run at one stored draw, with all else drawn from the model."""
        description, kept = self.traced.description, self.fates.kept
        own, shared = (jax.random.wrap_key_data(seed, impl="threefry2x32") for seed in seeds)

        def value_of(site: Message) -> jax.Array | None:
            if not is_latent(site) or is_stacked(site):
                return None
            name, key = site["name"], site["kwargs"]["rng_key"]
            if name in self.fates.outcomes:
                if scan_index(site) is not None or site["kwargs"]["sample_shape"]:
                    return None
                # The export's samplers are quicker, except a step at a time.
                return replicate(site | {"value": 0}, keys.point_key(keys.seed_of(key), 0, "iid"))
            if scan_index(site) is None and self._is_of_groups(name):
                key = jax.random.fold_in(shared, zlib.crc32(name.encode()))
            if name in kept:
                return kept[name].value(site, stored[name], key)
            return site["fn"](**site["kwargs"] | {"rng_key": key})

        try:
            return self.traced.run.but(rows=description.all_rows).trace(own, value_of)
        except NotImplementedError as error:
            raise ValueError(
                "A latent that is extended or redrawn has a prior that cannot be drawn from, such "
                "as an improper one."
            ) from error

    def draw(self, seeds: jax.Array, stored: Arrays) -> tuple[Arrays, Arrays, Arrays]:
        """Every site's value, new ones for those with data; the data's density; what has failed."""
        trace, description = self.trace(seeds, stored), self.traced.description
        values = {name: jnp.asarray(trace[name]["value"]) for name in description.sites}
        drawn, densities = dict(values), {}
        for number, name in enumerate(self.terms):
            if name in self.traced.density.shapes["replica"]:
                key = keys.point_key(keys.reseed(seeds[0], ~np.uint32(number)), 0, "iid")
                drawn[name] = replicate(trace[name], key)
        if self.scored:
            labels = tuple(name for group in self.scored.treatment.groups for name in group.names)
            latents = {n: values[n] for n in description.latents if n not in labels}
            wanted = Wanted(labels, tuple(self.terms.items()))
            found = of_a_draw(self.scored, {}, wanted, seeds[0], latents)
            drawn, densities = drawn | found["posterior"], found["log_likelihood"]
        fresh = {*self.fates.outcomes, *self.fates.extended, *self.fates.redrawn}
        faults = {
            name: _has_failed(trace[name], drawn[name])
            for name, site in description.sites.items()
            if site.kind == "deterministic" or (name in fresh and site.kind != "factor")
            if name not in self.traced.unsampled
        }
        return drawn, densities, faults


def _has_failed(site: Message, value: jax.Array) -> jax.Array:
    """For each entry. From parameters that are NaN, JAX draws a discrete value all the same."""
    if site["type"] != "sample" or not getattr(site["fn"].support, "is_discrete", False):
        return jnp.isnan(value)
    failed = ~jnp.asarray(site["fn"].support(value))
    for is_nan in map(jnp.isnan, jax.tree.leaves(site["fn"])):
        # A parameter may have axes of its own, as for categories.
        while is_nan.ndim > failed.ndim or any(
            a not in (1, b) for a, b in zip(is_nan.shape[::-1], failed.shape[::-1], strict=False)
        ):
            is_nan = is_nan.any(-1)
        failed |= is_nan
    return failed
