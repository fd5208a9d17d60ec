"""A model on new inputs, at stored draws."""

import dataclasses
from collections.abc import Callable, Collection

import jax
import jax.numpy as jnp
import numpy as np

from numpyro_yoaso.analysis.extension import extended
from numpyro_yoaso.analysis.observations import Factors, likelihood_terms, with_data
from numpyro_yoaso.analysis.quantities import Wanted, of_a_draw
from numpyro_yoaso.core.compat import Message
from numpyro_yoaso.core.staging import Compiler
from numpyro_yoaso.density.density import Arrays, Traced, trace_density
from numpyro_yoaso.density.description import Site
from numpyro_yoaso.density.joint import Joint, Treatment
from numpyro_yoaso.density.replicas import replicate
from numpyro_yoaso.density.sites import Trace, is_latent


@dataclasses.dataclass(frozen=True)
class Prediction:
    """What becomes of each site.

    Attributes:
        kept: The latents that take stored draws.
        extended: Those of them that the user let grow.
        scored: The model given all its latents but the labels that new outcomes tell of. None if
            there are no such outcomes.
        terms: By outcome that has data, the sites that add up to its log density.
    """

    traced: Traced
    kept: tuple[str, ...]
    extended: tuple[str, ...]
    scored: Joint | None
    terms: dict[str, tuple[str, ...]]

    @classmethod
    def plan(
        cls,
        call: Compiler,
        traced: Traced,
        stored_shape: Callable[[str], tuple[int, ...] | None],
        was_observed: Callable[[str], bool],
        extend: Collection[str],
        redraw: Collection[str],
        factors: Factors,
    ) -> "Prediction":
        """Nothing is guessed: a latent that may not be the fitted one must be named."""
        run, description = traced.run, traced.description
        names = description.names_of("param", "mutable")
        if missing := [name for name in names if name not in run.fixed]:
            raise ValueError(
                f"The saved fit lacks the model's parameters {missing}. Export it again with "
                "to_arviz, or bind them with numpyro.handlers.substitute(model, result.params)."
            )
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

        terms = with_data(traced, likelihood_terms(description, factors, is_strict=bool(observed)))
        scored = None
        if terms:
            labels = (
                description.of_kind("discrete").keys() - {*kept, *outcomes}
                if has_outcomes
                else set()
            )
            shapes = traced.density.shapes["value"]
            given = {name: shapes[name] for name in description.latents if name not in labels}
            own = trace_density(run, given=given)
            scored = Joint(own.density, Treatment.of(call, own, given))
            if inexact := scored.treatment.mean_field:
                raise ValueError(
                    f"The rows of {[*inexact]} interact, so they cannot be drawn given the new "
                    "outcomes. Leave the outcomes out."
                )
        return cls(traced, tuple(kept), tuple(grown), scored, terms)

    def _trace(self, key: jax.Array, stored: Arrays) -> Trace:
        """A run at one stored draw, with all else drawn from the model."""
        description = self.traced.description

        def value_of(site: Message) -> jax.Array | None:
            if not is_latent(site) or (name := site["name"]) not in stored:
                return None
            shape = description.sites[name].shape
            return (
                stored[name] if stored[name].shape == shape else extended(site, stored[name], shape)
            )

        try:
            return self.traced.run.but(rows=description.all_rows).trace(key, value_of)
        except NotImplementedError as error:
            raise ValueError(
                "A latent that is extended or redrawn has a prior that cannot be drawn from, such "
                "as an improper one."
            ) from error

    def draw(self, seed: jax.Array, stored: Arrays) -> tuple[Arrays, Arrays]:
        """Every site's value, with new ones for those that have data, and the data's density."""
        sampled = [name for name in self.terms if name in self.traced.density.shapes["replica"]]
        key = jax.random.wrap_key_data(seed, impl="threefry2x32")
        model_key, *keys = jax.random.split(key, 1 + len(sampled))
        trace = self._trace(model_key, stored)
        values = {name: jnp.asarray(trace[name]["value"]) for name in self.traced.description.sites}
        replicas = {name: replicate(trace[name], k) for name, k in zip(sampled, keys, strict=True)}
        if self.scored is None:
            return values, {}
        labels = tuple(name for group in self.scored.treatment.groups for name in group.names)
        latents = {n: values[n] for n in self.traced.description.latents if n not in labels}
        found = of_a_draw(self.scored, {}, Wanted(labels, tuple(self.terms.items())), seed, latents)
        return values | replicas | found["posterior"], found["log_likelihood"]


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
