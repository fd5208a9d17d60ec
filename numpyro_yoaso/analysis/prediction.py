"""A model on new inputs, at stored draws."""

import dataclasses
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from numpyro import handlers

from numpyro_yoaso.analysis import sites
from numpyro_yoaso.analysis.extension import extended
from numpyro_yoaso.analysis.factors import Factors, assign_factors, is_factor, refuse_unclear
from numpyro_yoaso.analysis.row_sums import summed_log_likelihood
from numpyro_yoaso.density.categories import discrete_sites
from numpyro_yoaso.density.description import Description, Site, describe
from numpyro_yoaso.density.enumeration import Group, find_groups
from numpyro_yoaso.density.runs import ModelRun
from numpyro_yoaso.density.sites import is_latent
from numpyro_yoaso.guides.discrete import DiscreteDraw


@dataclasses.dataclass(frozen=True)
class Prediction:
    """What becomes of each site.

    Attributes:
        kept: The latents that take stored draws.
        extended: Those of them that the user let grow.
        outcomes: The sites that were observed in the fit, or are now.
        labels: The discrete latents that are drawn given the new outcomes, by group.
    """

    run: ModelRun
    description: Description
    kept: tuple[str, ...]
    extended: tuple[str, ...]
    outcomes: tuple[str, ...]
    labels: tuple[Group, ...]
    factors: Factors

    @classmethod
    def plan(
        cls,
        run: ModelRun,
        stored_shape: Callable[[str], tuple[int, ...] | None],
        was_observed: Callable[[str], bool],
        extend: Collection[str],
        redraw: Collection[str],
        factors: Factors,
    ) -> "Prediction":
        """Nothing is guessed: a latent that may not be the fitted one must be named."""
        description = describe(run)
        names = description.names_of("param") + description.names_of("mutable")
        if missing := [name for name in names if name not in run.fixed]:
            raise ValueError(
                f"The saved fit lacks the model's parameters {missing}. Export it again with "
                "to_arviz, or bind them with numpyro.handlers.substitute(model, result.params)."
            )
        if description.subsampled:
            description = describe(run := run.but(rows=description.all_rows))
        known = {*description.latents, *description.names_of("plate")}
        known |= {frame.name for site in description.sites.values() for frame in site.frames}
        if unknown := sorted({*extend, *redraw} - known):
            raise ValueError(
                f"{unknown} is no plate or latent of the model, which has {sorted(known)}."
            )
        observed = description.of_kind("observed")
        outcomes = [name for name in description.sites if name in observed or was_observed(name)]
        with_rows = (description.sites[name] for name in outcomes if was_observed(name))
        rows = {frame.name for site in with_rows for frame in site.frames}
        has_outcomes = any(map(was_observed, observed))

        kept, grown = [], []
        for name, site in description.latents.items():
            plates = {frame.name for frame in site.frames}
            if name in outcomes or name in redraw or (name not in extend and plates & {*redraw}):
                continue
            may_grow, shape = bool({name, *plates} & {*extend}), stored_shape(name)
            if not may_grow and site.kind == "discrete" and has_outcomes and plates & rows:
                continue
            _check_kept(site, shape, may_grow, plates & rows)
            kept.append(name)
            grown += [name] * may_grow
        plan = cls(run, description, tuple(kept), tuple(grown), tuple(outcomes), (), factors)
        return dataclasses.replace(plan, labels=plan._find_labels()) if has_outcomes else plan

    def _find_labels(self) -> tuple[Group, ...]:
        latents = self.description.latents
        free = {n for n, s in latents.items() if s.kind == "discrete"} - {
            *self.kept,
            *self.outcomes,
        }
        if not free:
            return ()
        shown = {
            n: s for n, s in self.description.sites.items() if n in free or s.kind != "discrete"
        }
        with numpyro.validation_enabled(False):
            listed = discrete_sites(self.run, dataclasses.replace(self.description, sites=shown))

            def densities(indices: dict[str, jax.Array]) -> dict[str, jax.Array]:
                start = self.run.trace_at_zero()
                values = {site.name: site.value(indices[site.name]) for site in listed}
                return self.run.densities({name: start[name]["value"] for name in latents} | values)

            groups = find_groups(listed, self.description, densities)
        if inexact := [site.name for g in groups if not g.is_exact for site in g.sites]:
            raise ValueError(
                f"The rows of {inexact} interact, so they cannot be drawn given the new outcomes. "
                "Leave the outcomes out."
            )
        return groups

    def trace(self, key: jax.Array, stored: dict[str, jax.Array]) -> dict:
        """A run at one stored draw, with all else drawn from the model."""

        def value_of(site: dict) -> Any:
            if not is_latent(site) or (name := site["name"]) not in stored:
                return None
            shape = self.description.sites[name].shape
            return (
                stored[name] if stored[name].shape == shape else extended(site, stored[name], shape)
            )

        try:
            return self.run.but(key=key).trace_with_values(value_of)
        except NotImplementedError as error:
            raise ValueError(
                "A latent that is extended or redrawn has a prior that cannot be drawn from, such "
                "as an improper one."
            ) from error

    def draw(self, key: jax.Array, stored: dict, observed: Collection[str]) -> tuple[dict, dict]:
        """Every site's value, with new ones for the `observed`, and the log density of those."""
        model_key, label_key, *keys = jax.random.split(key, 2 + len(observed))
        trace = self.trace(model_key, stored)
        values = {name: site["value"] for name, site in trace.items()}
        for own, name in zip(keys, observed, strict=True):
            if sites.can_sample(trace[name]):
                values[name] = sites.replicate(trace[name], own)
        owners, unclear = assign_factors(trace, self.factors)
        refuse_unclear(tuple(unclear) if observed else ())
        terms = {name: [name, *owners.get(name, ())] for name in observed}
        terms |= {name: [name] for name in owners if is_factor(trace[name])}
        densities = {n: sum(sites.log_prob(trace[t]) for t in own) for n, own in terms.items()}
        latents = {name: site["value"] for name, site in trace.items() if is_latent(site)}
        for number, group in enumerate(self.labels):
            batches = {name: jnp.shape(densities[name]) for name in terms}
            given = lambda labels: self.run.trace(latents | labels)  # noqa: E731
            densities |= summed_log_likelihood(group, batches, terms, given)
            values |= self._label(group, trace, latents, jax.random.fold_in(label_key, number))
        return values, densities

    def _label(self, group: Group, trace: dict, latents: dict, key: jax.Array) -> dict:
        def densities(indices: dict[str, jax.Array]) -> dict[str, jax.Array]:
            return self.run.densities(
                latents | {s.name: s.value(indices[s.name]) for s in group.sites}
            )

        stand_ins = {site.name: jnp.zeros(site.shape, int) for site in group.sites}
        with handlers.block(), handlers.seed(rng_seed=key):
            return DiscreteDraw(densities, stand_ins, trace, 1).exact(group, takes_mode=False)


def _check_kept(site: Site, shape: tuple[int, ...] | None, may_grow: bool, rows: set[str]) -> None:
    name = site.name
    if shape is None:
        raise ValueError(
            f"The saved fit has no draws of the latent {name!r}. Export it with that site, or name "
            "it in redraw to draw it from the model."
        )
    if may_grow:
        if len(shape) != len(site.shape) or np.any(np.greater(shape, site.shape)):
            raise ValueError(
                f"Site {name!r} was fitted with shape {shape}, which cannot be extended to "
                f"{site.shape}. Keep the fitted entries first, or name it in redraw."
            )
    elif shape != site.shape or rows:
        label = next(iter(sorted(rows) or [frame.name for frame in site.frames]), name)
        problem = f"was fitted with shape {shape}, and now has shape {site.shape}"
        if shape == site.shape:
            problem = f"lies in {label!r}, the plate of the predicted rows"
        raise ValueError(
            f"Latent {name!r} {problem}. Pass extend=[{label!r}] if its first entries are the "
            f"fitted ones, or redraw=[{label!r}] to draw all of them afresh."
        )
