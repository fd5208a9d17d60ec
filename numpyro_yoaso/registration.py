"""Adds this package's names to NumPyro's namespaces."""

import numpyro.distributions
import numpyro.infer
import numpyro.infer.autoguide

from numpyro_yoaso import distributions, guides, kernels, svi


def register() -> None:
    """Make the distributions resolve in `numpyro.distributions`, the kernels and losses in
    `numpyro.infer`, and `AutoMixed` in `numpyro.infer.autoguide`. Existing names are kept."""
    for source, target in (
        (distributions, numpyro.distributions),
        (kernels, numpyro.infer),
        (svi, numpyro.infer),
        (guides, numpyro.infer.autoguide),
    ):
        for name in source.__all__:
            if isinstance(value := getattr(source, name), type):
                vars(target).setdefault(name, value)
