"""Which `factor` statements are a part of the rows' likelihood."""

from collections.abc import Mapping

import numpyro.distributions as dist

from numpyro_yoaso.density.sites import base_distribution, batch_shape, is_latent, sample_sites

# By factor: the observed site whose rows it adds to, True for rows of its own, or False.
Factors = Mapping[str, str | bool]


def is_factor(site: dict) -> bool:
    return isinstance(base_distribution(site["fn"]), dist.Unit)


def _plates(site: dict) -> set[str]:
    return {frame.name for frame in site["cond_indep_stack"]}


def assign_factors(trace: dict, given: Factors) -> tuple[dict[str, list[str]], list[str]]:
    """The factors that count with each observed site or alone, and those that are unclear."""
    sites = sample_sites(trace)
    factors = {site["name"]: site for site in sites if is_factor(site)}
    observed = {s["name"]: s for s in sites if s["is_observed"] and s["name"] not in factors}
    if unknown := [name for name in given if name not in factors]:
        raise ValueError(f"factors has {unknown}, but the model's factors are {[*factors]}.")
    latent_plates = [_plates(site) for site in sites if is_latent(site)]
    owners: dict[str, list[str]] = {}
    unclear = []
    for name, factor in factors.items():
        plates, shape = _plates(factor), batch_shape(factor)
        alike = [n for n, site in observed.items() if batch_shape(site) == shape]
        within = [n for n in alike if plates and _plates(observed[n]) == plates]
        owner = given.get(name, within[0] if len(within) == 1 else None)
        if owner is None:
            # It is a penalty if it is one number, or lies with latents and no data.
            has_data = any(plates and plates <= _plates(site) for site in observed.values())
            is_penalty = not shape or (not has_data and plates in latent_plates and plates)
            unclear += [name] * bool(observed and not is_penalty and (plates or alike))
        elif isinstance(owner, str) and owner not in alike:
            raise ValueError(f"Factor {name!r} has shape {shape}, and no observed {owner!r} has.")
        elif owner:
            owners.setdefault(name if owner is True else owner, []).append(name)  # type: ignore[arg-type]
    return owners, unclear


def refuse_unclear(names: tuple[str, ...]) -> None:
    if names:
        raise ValueError(
            f"It is unclear whether the factors {[*names]} are a part of the likelihood. Say "
            f"which, as in factors={{{names[0]!r}: ...}}: the name of the observed site whose rows "
            "it adds to, True if it has rows of its own, or False if it is a penalty."
        )
