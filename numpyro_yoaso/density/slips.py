"""Slips in a model that JAX would pass over without a word."""

import itertools

import numpy as np

from numpyro_yoaso.core.staging import Compiler
from numpyro_yoaso.density.arguments import check_integers, named_arrays, named_categoricals
from numpyro_yoaso.density.density import Traced
from numpyro_yoaso.density.description import Description
from numpyro_yoaso.density.indices import stray_index

_CODES = "Codes start at 0: subtract 1 from codes that start at 1, or use pandas.factorize."
_MISSING = "Drop or mask those rows, or give them a group of their own."


def check_model(call: Compiler, traced: Traced, advice: str = "") -> None:
    """Refuse a model that indexes outside an array, or crosses its rows."""
    run, density = traced.run, traced.density.only("log_prob", "value")
    given = run.model, run.args, run.kwargs
    _check_broadcasting(density.description)
    check_integers(*given, density.program.constants)
    arrays = named_arrays(*given) | {n: v.codes for n, v in named_categoricals(*given).items()}
    codes = {
        name: np.asarray(value)
        for name, value in arrays.items()
        if value.dtype.kind in "iu" and value.size and getattr(value, "is_fully_addressable", True)
    }
    if not (stray := stray_index(call, density, [*codes.values()])):
        return
    index, size = stray
    names = [name for name, own in codes.items() if (own == index).any()]
    names = names or [name for name, own in codes.items() if own.max() >= size]
    source = f"Argument {' or '.join(names)}" if names else "An index array in the model"
    if index < 0:
        raise IndexError(
            f"{source} holds the code {index}, as pandas gives for an unseen or missing group. JAX "
            f"would read entry {index + size} for it. {advice or _MISSING}"
        )
    raise IndexError(
        f"{source} holds the index {index}, which is out of range for an axis of length {size}. "
        + (advice or _CODES)
    )


def _check_broadcasting(description: Description) -> None:
    for site in description.of_kind("observed").values():
        batch, own = site.batch_shape, site.shape[: len(site.shape) - site.event_dim]
        own = (1,) * (len(batch) - len(own)) + own
        for i, j in itertools.permutations(range(len(batch)), 2):
            is_meant = site.plate_at(i) and site.plate_at(j)
            if own[i] == 1 < batch[i] == own[j] and not is_meant:
                raise ValueError(
                    f"Site {site.name!r} has data of shape {site.shape}, which broadcast against "
                    f"its distribution to {batch}: every row would be compared with every other. "
                    "Flatten the column with ravel(). If it is meant, put both axes in plates."
                )
