"""Which latents keep their fitted draws on new inputs. One that may not be the same is refused."""

from collections.abc import Collection
from typing import NamedTuple

import jax
import numpy as np

from numpyro_yoaso.analysis.labels import storable
from numpyro_yoaso.analysis.placement import Matching, Placement
from numpyro_yoaso.analysis.rows import along_rows, axes_among
from numpyro_yoaso.density.density import Traced
from numpyro_yoaso.density.description import Site
from numpyro_yoaso.density.ties import Ties


class Fates(NamedTuple):
    """What becomes of each site.

    Attributes:
        outcomes: The sites that have data, or had in the fit.
        kept: By latent that takes stored draws, where they go.
        extended: Those of them that the user let grow.
        redrawn: The other latents.
    """

    outcomes: tuple[str, ...]
    kept: dict[str, Placement]
    extended: tuple[str, ...]
    redrawn: tuple[str, ...]

    @classmethod
    def of(
        cls,
        traced: Traced,
        matching: Matching,
        fitted_outcomes: Collection[str],
        replaced: Collection[str],
        extend: Collection[str],
        redraw: Collection[str],
    ) -> Fates:
        """`replaced` has the arguments whose shape is the fitted one, but not their values."""
        description = traced.description
        known = {*description.latents, *description.names_of("plate")}
        known |= {plate for site in description.sites.values() for plate in site.plates}
        if unknown := sorted({*extend, *redraw} - known):
            raise ValueError(
                f"{unknown} is no plate or latent of the model, which has {sorted(known)}."
            )
        observed = description.of_kind("observed")
        outcomes = tuple(n for n in description.sites if n in observed or n in fitted_outcomes)
        with_rows = [description.sites[name].plates for name in fitted_outcomes]
        has_data = not observed.keys().isdisjoint(fitted_outcomes)
        latents = {n: site for n, site in description.latents.items() if n not in outcomes}
        of_arguments = along_rows(traced, replaced)

        kept, extended = {}, []
        for name, site in latents.items():
            may_grow = not {name, *site.plates}.isdisjoint(extend)
            rows = next((own for own in with_rows if own and own <= site.plates), set())
            is_label = not may_grow and site.kind == "discrete" and has_data and rows
            if name in redraw or (name not in extend and site.plates & {*redraw}) or is_label:
                continue
            if storable(name) not in matching.posterior:
                raise ValueError(
                    f"The saved fit has no draws of the latent {name!r}. Export it with that site, "
                    "or name it in redraw to draw it from the model."
                )
            kept[name] = matching.placement(site)
            _check_kept(site, kept[name], may_grow, rows, of_arguments[name])
            extended += [name] * may_grow
        _check_moves(traced, kept)
        return cls(outcomes, kept, tuple(extended), tuple(n for n in latents if n not in kept))


def _check_kept(
    site: Site, placement: Placement, may_grow: bool, rows: set[str], of_arguments: set[int]
) -> None:
    name, shape = site.name, tuple(axis.num_fitted for axis in placement.axes)
    for i, axis in enumerate(placement.axes):
        label = site.plate_at(i) or name
        if may_grow and len(axis.source) < axis.num_fitted and not axis.is_labelled:
            raise ValueError(
                f"Site {name!r} was fitted with shape {shape}, which cannot be extended to "
                f"{site.shape}. Keep the fitted entries first, or name it in redraw."
            )
        if may_grow or (axis.is_labelled and not axis.grows):
            continue
        if axis.is_labelled:
            raise ValueError(
                f"{np.sum(axis.source < 0)} of the labels of {axis.dim!r} were not fitted. Pass "
                f"extend=[{label!r}] to draw those entries of {name!r} from the model."
            )
        if len(axis.source) != axis.num_fitted:
            problem = f"was fitted with shape {shape}, and now has shape {site.shape}"
        elif shape != site.shape:
            continue
        elif label in rows:
            problem = f"lies in {label!r}, the plate of the predicted rows"
        elif i in of_arguments:
            problem = "runs along the rows of an argument, and those are not the fitted rows"
        else:
            continue
        raise ValueError(
            f"Latent {name!r} {problem}. Pass extend=[{label!r}] if its first entries are the "
            f"fitted ones, or redraw=[{label!r}] to draw all of them afresh."
        )


def _check_moves(traced: Traced, kept: dict[str, Placement]) -> None:
    """Labels may move entries only where all that runs along them moves too, and means the same."""
    moved = {a.num_fitted: a.dim for own in kept.values() for a in own.axes if a.is_moved}
    if not moved:
        return
    description, sites = traced.description, traced.description.sites
    # A latent's own prior may have any order, as its draws do not pass through that.
    for name, placement in kept.items():
        density = traced.density.only("log_prob", "value", of=sites.keys() - {name})
        ordered = axes_among(density, ties := Ties(density.program.jaxpr), ties.ordered)[name]
        for i, axis in enumerate(placement.axes):
            if axis.is_moved and i in ordered:
                raise ValueError(
                    f"The model takes {name!r} in order along {axis.dim!r}, so the fitted labels "
                    "must come first there, in their order."
                )
            if axis.dim == f"{storable(name)}_dim_{i}" and axis.num_fitted in moved:
                raise ValueError(
                    f"The labels of {moved[axis.num_fitted]!r} have moved, and axis {i} of "
                    f"{name!r} is as long but has no name. Give it that name or another, in dims."
                )
    for name in description.names_of("param"):
        lengths = {n for leaf in jax.tree.leaves(traced.run.fixed[name]) for n in np.shape(leaf)}
        for length in lengths & moved.keys():
            raise ValueError(
                f"The labels of {moved[length]!r} have moved, and the parameter {name!r} is as "
                "long but has no labels. Put the fitted labels first, in their order."
            )
