"""A fit as ArviZ data."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
import psutil
from numpyro.infer import SVI
from numpyro.infer.svi import SVIRunResult

from numpyro_yoaso.analysis.diagnosis import assemble
from numpyro_yoaso.analysis.importance import DRAWS_PER_REPEAT, WeightedDraws, resample_indices
from numpyro_yoaso.analysis.labels import SAMPLE_DIMS, Labels, with_sample_coords
from numpyro_yoaso.analysis.report import Diagnosis
from numpyro_yoaso.core.compat import arviz_container
from numpyro_yoaso.core.keys import words_of
from numpyro_yoaso.core.options import check_count, check_flags
from numpyro_yoaso.core.results import Result
from numpyro_yoaso.posterior.batches import SEED, Batched, collect, keys_of, seeds
from numpyro_yoaso.posterior.checks import as_key, refuses_collisions
from numpyro_yoaso.posterior.draw import Draw, replicated_data, trace_prior, variable_values
from numpyro_yoaso.posterior.fitted import restore
from numpyro_yoaso.posterior.roles import find_roles

# Resampling chooses among at least this many draws for each one that it keeps.
POOL_FACTOR = 20
# The share of the available memory that an export may fill.
MEMORY_SHARE = 0.8


@refuses_collisions
def to_arviz(
    kernel: SVI,
    result: SVIRunResult,
    /,
    *args: Any,
    num_samples: int = 1000,
    rng_key: jax.Array | None = None,
    coords: Mapping[str, Any] | None = None,
    dims: Mapping[str, Sequence[str]] | None = None,
    var_names: Sequence[str] | None = None,
    log_likelihood: bool = True,
    posterior_predictive: bool = True,
    prior: bool = False,
    resample: bool = False,
    **kwargs: Any,
) -> Any:
    """Draw from a fitted guide, and return the draws in ArviZ's own container.

    The groups are `posterior`, `log_likelihood`, `posterior_predictive`, `observed_data`,
    `sample_stats` (each draw's `log_p` and `log_q`) and `fit` (each step's loss and trace). The
    verdict and k-hat of `diagnose` are in `attrs`. Read them: the draws are independent, so
    their effective sample size looks healthy however bad the guide is.

    Args:
        kernel: One of this package's kernels, or NumPyro's `SVI`.
        result: What its `fit` or `run` returned.
        *args: The arguments that were fitted.
        num_samples: How many draws to make. They form one chain.
        rng_key: Decides the draws. The default is a fixed key.
        coords: Labels, by dimension. Plates are dimensions already.
        dims: By site, a name for every axis, or for every axis that is not a plate.
        var_names: The latent and deterministic sites to keep. The default is all of them.
        log_likelihood: Whether to include that group.
        posterior_predictive: Whether to include that group.
        prior: Whether to add the groups `prior` and `prior_predictive`.
        resample: Whether to move the draws towards the posterior by Pareto-smoothed importance
            resampling. Some draws may then appear more than once.
        **kwargs: The keyword arguments that were fitted.

    Returns:
        An `arviz.InferenceData` under ArviZ 0.x, and an `xarray.DataTree` under ArviZ 1.x.

    Raises:
        ValueError: If the data are missing or have other shapes than were fitted, or if
            `resample` is asked for and k-hat is too high for it.
        MemoryError: Before any draw is made, if the output would not fit in memory.
    """
    check_count("num_samples", num_samples)
    check_flags(
        log_likelihood=log_likelihood,
        posterior_predictive=posterior_predictive,
        prior=prior,
        resample=resample,
    )
    rng_key = as_key(rng_key)
    fitted = restore(kernel, result, args, kwargs)
    roles = find_roles(fitted)
    labels = Labels(roles, coords or {}, dims or {})
    kept = dataclasses.replace(roles, variables=_select(roles.variables, var_names))

    def per_draw(seed: jax.Array, noise: jax.Array) -> dict[str, dict]:
        draw, keys = Draw(fitted, roles, seed), keys_of(noise, 3)
        groups = {"posterior": variable_values(draw.model_trace, kept)}
        if log_likelihood:
            groups["log_likelihood"] = draw.log_likelihood()
        if posterior_predictive:
            groups["posterior_predictive"] = replicated_data(draw.model_trace, roles, keys[0])
        if prior:
            trace = trace_prior(fitted, keys[1])
            groups["prior"] = variable_values(trace, kept)
            groups["prior_predictive"] = replicated_data(trace, roles, keys[2])
        return groups

    draws = Batched(fitted.call, per_draw, SEED, SEED)
    _check_memory(draws.shapes, num_samples)
    survey = WeightedDraws(fitted, roles, rng_key)
    report = assemble(result, roles, survey, survey.repeat_khat(DRAWS_PER_REPEAT))
    survey.extend_to(num_samples)
    indices = _resample(survey, report, num_samples) if resample else np.arange(num_samples)
    # Predictions go by position, so a draw that resampling repeats gets new ones each time.
    inputs = seeds(rng_key, 0, indices), seeds(rng_key, 1, np.arange(num_samples))
    groups = collect(draws(*inputs), draws.shapes, num_samples)

    densities = {"log_p": survey.record.log_p[indices], "log_q": survey.record.log_q[indices]}
    observed = {name: site.unmasked(site.value) for name, site in roles.observations.items()}
    datasets = {
        **{group: labels.dataset(arrays) for group, arrays in groups.items()},
        "observed_data": labels.dataset(observed, has_draws=False),
        **_records(result, densities),
    }
    attrs = _verdict(report) | {"resampled": int(resample), "distinct_draws": len(set(indices))}
    return arviz_container({name: data for name, data in datasets.items() if data}, attrs)


def _select(variables: dict[str, Any], names: Sequence[str] | None) -> dict[str, Any]:
    if names is None:
        return variables
    names = [names] if isinstance(names, str) else names
    if unknown := [name for name in names if name not in variables]:
        raise ValueError(f"var_names has {unknown}, but the model has only {list(variables)}.")
    return {name: variables[name] for name in names}


def _check_memory(shapes: dict[str, dict], num_samples: int) -> None:
    per_draw = {
        group: sum(array.size * array.dtype.itemsize for array in arrays.values())
        for group, arrays in shapes.items()
    }
    room = int(MEMORY_SHARE * psutil.virtual_memory().available)
    if int(num_samples) * sum(per_draw.values()) > room:
        needs = ", ".join(f"{g} {n * int(num_samples) / 1e9:.3g} GB" for g, n in per_draw.items())
        raise MemoryError(
            f"The export needs more than the {room / 1e9:.3g} GB of memory to spare ({needs}). "
            f"Ask for num_samples={room // sum(per_draw.values())} or fewer, pass "
            "log_likelihood=False or posterior_predictive=False, or choose sites with var_names."
        )


def _resample(survey: WeightedDraws, report: Diagnosis, count: int) -> np.ndarray:
    if report.khat >= report.khat_threshold:
        raise ValueError(
            f"Resampling needs a Pareto k-hat below {report.khat_threshold}, and this fit has "
            f"{report.khat:.2f}. {' '.join(report.advice)}"
        )
    survey.extend_to(POOL_FACTOR * count)
    return resample_indices(
        survey.record.log_weights, count, np.random.default_rng(words_of(survey.rng_key))
    )


def _records(result: SVIRunResult, densities: dict[str, np.ndarray]) -> dict[str, Any]:
    import xarray

    steps = {
        "loss": result.losses,
        **(result.trace._asdict() if isinstance(result, Result) else {}),
    }
    return {
        "sample_stats": with_sample_coords(
            xarray.Dataset({name: (SAMPLE_DIMS, value[None]) for name, value in densities.items()})
        ),
        "fit": xarray.Dataset(
            {name: ("step", np.array(values)) for name, values in steps.items()},
            {"step": np.arange(len(steps["loss"]))},
        ),
    }


def _verdict(report: Diagnosis) -> dict[str, Any]:
    names = ("verdict", "status", "khat", "khat_sd", "khat_threshold", "kl")
    estimates = ("elbo", "elbo_se", "log_evidence", "log_evidence_se")
    attrs = {name: getattr(report, name) for name in (*names, *estimates)}
    # netCDF stores neither booleans nor None.
    if report.converged is not None:
        attrs["converged"] = int(report.converged)
    return {"inference_library": "numpyro_yoaso", "ok": int(report.ok), **attrs}
