"""What a kernel needs to know of NumPyro's own autoguides, and of the default one."""

import contextlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import numpy as np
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
from numpyro_yoaso.core.layout import Layout, Packing, Params
from numpyro_yoaso.density.runs import init_near_zero
from numpyro_yoaso.guides.auto_mixed import AutoMixed
from numpyro_yoaso.guides.gaussian import Block


def parts_of(guide: Callable) -> Iterator[AutoGuide]:
    """The autoguides in `guide`; none if it is hand-written."""
    if isinstance(guide, AutoGuideList):
        for part in guide:
            yield from parts_of(part)
    elif isinstance(guide, AutoGuide):
        yield guide


def blocks_of(guide: Callable, params: Params) -> Iterator[Block]:
    """The locations in a guide, each with its scale where that is a plain one."""
    for part in parts_of(guide):
        prefix = part.prefix
        if isinstance(part, AutoMixed):
            yield from part.reading.gaussian.blocks if part.reading else ()
        elif isinstance(part, AutoNormal | AutoDelta):
            for name in part.prototype_trace:
                if (loc := f"{name}_{prefix}_loc") in params:
                    scale = f"{name}_{prefix}_scale" if isinstance(part, AutoNormal) else None
                    yield Block(
                        loc, scale, False, Packing.of({name: np.shape(params[loc])}).entries
                    )
        elif isinstance(part, AutoContinuous) and (loc := f"{prefix}_loc") in params:
            entries = jax.device_get(latent_unpacker(part)(np.arange(part.latent_dim)))
            if isinstance(part, AutoMultivariateNormal):
                yield Block(loc, f"{prefix}_scale_tril", True, entries)
            else:
                has_sds = isinstance(part, AutoDiagonalNormal | AutoLowRankMultivariateNormal)
                yield Block(loc, f"{prefix}_scale" if has_sds else None, False, entries)


class Marginals(NamedTuple):
    """The latents for which an autoguide has a location and a plain scale."""

    blocks: list[Block]
    packing: Packing

    @classmethod
    def of(cls, guide: Callable, params: Params) -> Marginals:
        blocks = [block for block in blocks_of(guide, params) if block.scale]
        return cls(
            blocks, Packing.of({n: np.shape(at) for b in blocks for n, at in b.entries.items()})
        )

    def _packed(self, of_block: Callable[[Block], np.ndarray]) -> np.ndarray:
        found = ((of_block(block), block.entries) for block in self.blocks)
        return self.packing.join({n: v[at] for v, own in found for n, at in own.items()})

    def places(self, layout: Layout) -> np.ndarray:
        """Those of their locations among the flat parameters."""
        return self._packed(lambda block: np.flatnonzero(layout.entries({block.loc}))).astype(int)

    def moments(self, params: Params) -> tuple[np.ndarray, np.ndarray]:
        """Their means, in the parameters' own precision, and their sds."""

        def sds(block: Block) -> np.ndarray:
            scale = np.asarray(params[str(block.scale)], float)
            return np.linalg.norm(scale, axis=1) if block.is_full_rank else scale.ravel()

        return self._packed(lambda block: np.asarray(params[block.loc]).ravel()), self._packed(sds)


@contextlib.contextmanager
def starting_near_zero(guide: Callable) -> Iterator[None]:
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
