"""What a kernel needs to know of NumPyro's own autoguides, and of the default one."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpyro.distributions.transforms import ExpTransform, IdentityTransform, SoftplusTransform
from numpyro.infer import init_to_median, init_to_uniform
from numpyro.infer.autoguide import (
    AutoContinuous,
    AutoDelta,
    AutoDiagonalNormal,
    AutoGuide,
    AutoGuideList,
    AutoLowRankMultivariateNormal,
    AutoMultivariateNormal,
    AutoNormal,
)

from numpyro_yoaso.core.compat import latent_unpacker
from numpyro_yoaso.core.layout import Layout
from numpyro_yoaso.density.runs import init_near_zero
from numpyro_yoaso.guides.auto_mixed import AutoMixed
from numpyro_yoaso.guides.gaussian import Block, numbered
from numpyro_yoaso.svi.geometry import FullRank, Geometry, Scale


def parts_of(guide: Any) -> Iterator[AutoGuide]:
    """The autoguides in `guide`; none if it is hand-written."""
    if isinstance(guide, AutoGuideList):
        for part in guide:
            yield from parts_of(part)
    elif isinstance(guide, AutoGuide):
        yield guide


def blocks_of(guide: Any, params: dict[str, Any]) -> Iterator[Block]:
    """The locations in a guide, each with its scale where that is a plain one."""
    for part in parts_of(guide):
        prefix = part.prefix
        if isinstance(part, AutoMixed):
            yield from part.reading.gaussian.blocks if part.reading else ()
        elif isinstance(part, AutoNormal | AutoDelta):
            for name in part.prototype_trace:
                if (loc := f"{name}_{prefix}_loc") in params:
                    scale = f"{name}_{prefix}_scale" if isinstance(part, AutoNormal) else None
                    yield Block(loc, scale, False, numbered({name: np.shape(params[loc])}))
        elif isinstance(part, AutoContinuous) and (loc := f"{prefix}_loc") in params:
            entries = latent_unpacker(part)(np.arange(part.latent_dim))
            if isinstance(part, AutoMultivariateNormal):
                yield Block(loc, f"{prefix}_scale_tril", True, entries)
            else:
                has_sds = isinstance(part, AutoDiagonalNormal | AutoLowRankMultivariateNormal)
                yield Block(loc, f"{prefix}_scale" if has_sds else None, False, entries)


def geometry_of(
    guide: Any, params: dict[str, Any], transforms: dict[str, Any], subsampled: dict[str, int]
) -> Geometry:
    """The natural coordinates of `params`. A transport map among them stays as it is."""

    def transformed_by(kind: Any) -> tuple[str, ...]:
        return tuple(name for name in params if isinstance(transforms[name], kind))

    layout, blocks, parts = Layout.of(params), [*blocks_of(guide, params)], [*parts_of(guide)]
    positive = transformed_by(ExpTransform | SoftplusTransform)
    # A low-rank guide's scales are only a part of its standard deviations.
    partial = [f"{p.prefix}_scale" for p in parts if isinstance(p, AutoLowRankMultivariateNormal)]
    scales = [b.scale for b in blocks if b.scale in positive and b.scale not in partial]
    readings = [part.reading for part in parts if isinstance(part, AutoMixed) and part.reading]
    shapes = zip(layout.names, layout.shapes, strict=True)
    return Geometry(
        layout,
        tuple(FullRank(b.loc, b.scale, transforms[b.scale]) for b in blocks if b.is_full_rank),  # type: ignore[arg-type, index]
        tuple(Scale(name, transforms[name]) for name in scales if name),
        tuple(
            reading.logit_name(site)
            for reading in readings
            for group in reading.groups
            for site in group.sites
            if not group.is_exact
        ),
        tuple(name for name, shape in shapes if {*subsampled.values()} & {*shape}),
        tuple(block.loc for block in blocks),
        transformed_by(IdentityTransform),
        positive,
        bool(subsampled),
    )


@contextlib.contextmanager
def starting_near_zero(guide: Any) -> Iterator[None]:
    """Replaces default starts, all of which can overflow if a covariate is unscaled."""
    defaults = [
        (part, part.init_loc_fn)
        for part in parts_of(guide)
        if part.init_loc_fn in (init_to_uniform, init_to_median)
    ]
    for part, _ in defaults:
        part.init_loc_fn = init_near_zero
    try:
        yield
    finally:
        for part, default in defaults:
            part.init_loc_fn = default
