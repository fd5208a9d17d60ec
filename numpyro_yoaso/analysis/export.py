"""A fit as ArviZ data."""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from numpyro.infer import SVI
from numpyro.infer.svi import SVIRunResult
from tqdm import tqdm

from numpyro_yoaso.analysis.assessment import assess
from numpyro_yoaso.analysis.batches import SEED, Batched, check_memory, collect, keys_of, seeds
from numpyro_yoaso.analysis.checks import as_key, takes_a_fit
from numpyro_yoaso.analysis.draw import Draw, replicated_data, trace_prior, variable_values
from numpyro_yoaso.analysis.factors import Factors, refuse_unclear
from numpyro_yoaso.analysis.fitted import restore
from numpyro_yoaso.analysis.importance import WeightedDraws, resample_indices
from numpyro_yoaso.analysis.labels import SAMPLE_DIMS, Labels, select, with_sample_coords
from numpyro_yoaso.analysis.report import Diagnosis
from numpyro_yoaso.analysis.roles import find_roles
from numpyro_yoaso.analysis.saved import params_dataset
from numpyro_yoaso.chains.hamiltonian import Chains
from numpyro_yoaso.core.compat import arviz_container
from numpyro_yoaso.core.keys import words_of
from numpyro_yoaso.core.options import check_count, check_flags
from numpyro_yoaso.core.results import Result
from numpyro_yoaso.laplace.probe import LANES

# Resampling chooses among at least this many draws for each one that it keeps.
POOL_FACTOR = 20
_HOW_TO_ASK_FOR_LESS = (
    "Ask for num_samples={count} or fewer, pass log_likelihood=False or "
    "posterior_predictive=False, or choose sites with var_names."
)


@takes_a_fit
def to_arviz(
    kernel: SVI,
    result: SVIRunResult,
    /,
    *args: Any,
    refine: bool | None = None,
    num_samples: int = 1000,
    rng_key: jax.Array | None = None,
    coords: Mapping[str, Any] | None = None,
    dims: Mapping[str, Sequence[str]] | None = None,
    var_names: Sequence[str] | None = None,
    factors: Factors | None = None,
    log_likelihood: bool = True,
    posterior_predictive: bool = True,
    prior: bool = False,
    resample: bool = False,
    progress_bar: bool = True,
    **kwargs: Any,
) -> Any:
    """A fit's posterior draws in ArviZ's own container, corrected by chains where they ran.

    The groups are `posterior`, `log_likelihood`, `posterior_predictive`, `observed_data`,
    `sample_stats`, `fit` (each step's loss and trace) and `params`. The verdict of `diagnose` is in
    `attrs`. Read it: the guide's own draws are independent, so their effective sample size looks
    healthy however bad the guide is.

    Args:
        kernel: One of this package's kernels, or NumPyro's `SVI`.
        result: What its `fit` or `run` returned, or the state after a loop of `update`.
        *args: The arguments that were fitted.
        refine: As in `diagnose`. False gives the guide's own draws.
        num_samples: How many draws to give. The guide's form one chain. Corrected ones form 16,
            and their number is rounded up to suit.
        rng_key: Decides the draws. The default is a fixed key.
        coords: Labels, by dimension. Plates are dimensions already.
        dims: By site, a name for every axis, or for every axis that is not a plate.
        var_names: The latent and deterministic sites to keep. The default is all of them.
        factors: By `factor`, where that is unclear: the observed site with whose rows it counts
            in `log_likelihood`, True if it has rows of its own, or False if it is a penalty.
        log_likelihood: Whether to include that group.
        posterior_predictive: Whether to include that group.
        prior: Whether to add the groups `prior` and `prior_predictive`.
        resample: Whether to move the draws towards the posterior by Pareto-smoothed importance
            resampling, in place of chains. Some draws may then appear more than once.
        progress_bar: Whether to show progress.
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
    if resample and refine:
        raise ValueError("resample and refine are two ways to correct the draws. Choose one.")
    rng_key, refine = as_key(rng_key), False if resample else refine
    fitted = restore(kernel, result, args, kwargs)
    roles = find_roles(fitted, factors)
    refuse_unclear(roles.unclear_factors if log_likelihood else ())
    labels = Labels(roles.variables, roles.observations, coords or {}, dims or {})
    kept = dataclasses.replace(roles, variables=select(roles.variables, var_names))

    def per_draw(seed: jax.Array, latents: dict) -> dict[str, dict]:
        draw, keys = Draw(fitted, roles, seed, latents), keys_of(seed, 6)[3:]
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

    program = Batched(fitted.call, per_draw, num_samples, SEED, roles.examples)
    check_memory(program.shapes, num_samples, _HOW_TO_ASK_FOR_LESS)
    with tqdm(disable=not progress_bar, leave=False) as bar:
        chose_guide = getattr(kernel, "chose_guide", False)
        found = assess(fitted, roles, refine, chose_guide, rng_key, None, bar)
        report = found.report(result)
        if found.chains:
            latents, stats = _corrected(found.chains, num_samples, rng_key, bar)
        else:
            latents, stats = _own(found.draws, report, num_samples, resample)
        shape = next(iter(stats.values())).shape
        bar.set_description_str("exporting")
        bar.reset(count := math.prod(shape))
        # Predictions go by position, so a draw that resampling repeats gets new ones each time.
        chunks = _chain(program, seeds(rng_key, 1, np.arange(count)), latents, roles.guided)
        groups = collect(chunks, program.shapes, count, bar)

    observed = {
        name: site.unmasked(site.value)
        for name, site in roles.observations.items()
        if not site.is_factor
    }
    attrs = _verdict(report) | {"resampled": int(resample), "refined": int(bool(found.chains))}
    attrs["distinct_draws"] = len(np.unique(stats.pop("id"))) if "id" in stats else count
    datasets = {
        **{group: labels.dataset(arrays, shape[0]) for group, arrays in groups.items()},
        "observed_data": labels.dataset(observed),
        **_records(result, stats),
        "params": params_dataset(fitted.params, roles.model_params),
    }
    return arviz_container({name: data for name, data in datasets.items() if data}, attrs)


def _corrected(chains: Chains, count: int, rng_key: Any, bar: tqdm) -> tuple[Iterator, dict]:
    """The latents in chunks, and each draw's statistics."""
    flat, *stats = draws = chains.take(-(-count // LANES), bar)
    flat = flat.reshape(-1, flat.shape[-1])
    latents = chains.target.completer(len(flat))(seeds(rng_key, 2, np.arange(len(flat))), flat)
    return latents, dict(zip(draws._fields[1:], stats, strict=True))


def _own(
    draws: WeightedDraws, report: Diagnosis, count: int, resample: bool
) -> tuple[Iterator, dict]:
    if resample and report.khat >= report.khat_threshold:
        raise ValueError(
            f"Resampling needs a Pareto k-hat below {report.khat_threshold}, and this fit has "
            f"{report.khat:.2f}. {' '.join(report.advice)}"
        )
    draws.extend_to(count * (POOL_FACTOR if resample else 1))
    record, rng = draws.record, np.random.default_rng(words_of(draws.rng_key))
    ids = resample_indices(record.log_weights, count, rng) if resample else np.arange(count)
    stats = {"log_p": record.log_p[ids], "log_q": record.log_q[ids], "id": ids}
    return draws.latents(ids), {name: values[None] for name, values in stats.items()}


def _chain(program: Batched, seeds: np.ndarray, latents: Iterator[dict], names: tuple) -> Iterator:
    """`program` on each chunk of latents, with the seeds in their order."""
    done = 0
    for chunk in latents if names else [{}]:
        count = len(chunk[names[0]]) if names else len(seeds)
        yield from program(seeds[done : done + count], {name: chunk[name] for name in names})
        done += count


def _records(result: SVIRunResult, stats: dict[str, np.ndarray]) -> dict[str, Any]:
    import xarray

    steps = {
        "loss": result.losses,
        **(result.trace._asdict() if isinstance(result, Result) else {}),
    }
    return {
        "sample_stats": with_sample_coords(
            xarray.Dataset({name: (SAMPLE_DIMS, value) for name, value in stats.items()})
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
