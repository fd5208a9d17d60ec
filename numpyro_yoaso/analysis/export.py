"""A fit as ArviZ data."""

import functools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import xarray
from numpyro.infer import SVI
from numpyro.infer.svi import SVIRunResult
from tqdm import tqdm

from numpyro_yoaso.analysis.batches import check_memory, collect, each_draw, seeds
from numpyro_yoaso.analysis.checks import as_key, takes_a_fit
from numpyro_yoaso.analysis.dic import dic
from numpyro_yoaso.analysis.draws import HostArrays, MappedDraws
from numpyro_yoaso.analysis.fitted import Fitted, restore
from numpyro_yoaso.analysis.importance import resample_indices
from numpyro_yoaso.analysis.labels import SAMPLE_DIMS, Labels, sample_coords, select
from numpyro_yoaso.analysis.observations import Factors, Observation, read_observations
from numpyro_yoaso.analysis.posterior import Posterior, Request, assess
from numpyro_yoaso.analysis.quantities import Groups, Wanted, quantities
from numpyro_yoaso.analysis.record import ATTRIBUTE, Record
from numpyro_yoaso.analysis.report import Diagnosis
from numpyro_yoaso.analysis.saved import params_dataset
from numpyro_yoaso.chains.mixing import NUM_CHAINS, NUM_DRAWS, SMALL_SITE, mixing_of
from numpyro_yoaso.chains.rounds import Budget
from numpyro_yoaso.core import keys
from numpyro_yoaso.core.chunks import total
from numpyro_yoaso.core.errors import warn_of_draws
from numpyro_yoaso.core.options import check_count, check_flags, deadline_after
from numpyro_yoaso.core.results import Result
from numpyro_yoaso.core.staging import Staged, stage
from numpyro_yoaso.density.density import SEED, Arrays
from numpyro_yoaso.density.joint import Joint
from numpyro_yoaso.density.replicas import replicate, warn_of_unsampled
from numpyro_yoaso.laplace.build import on_the_host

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
    num_samples: int = NUM_DRAWS,
    max_seconds: float | None = None,
    rng_key: jax.Array | None = None,
    coords: Mapping[str, Any] | None = None,
    dims: Mapping[str, Sequence[str]] | None = None,
    var_names: Sequence[str] | None = None,
    factors: Factors | None = None,
    log_likelihood: bool = True,
    posterior_predictive: bool = True,
    prior: bool = False,
    log_prior: bool = False,
    resample: bool = False,
    progress_bar: bool = True,
    **kwargs: Any,
) -> xarray.DataTree:
    """A fit's posterior draws in ArviZ's own container, corrected by chains where they ran.

    The groups are `posterior`, `log_likelihood`, `posterior_predictive`, `observed_data`,
    `sample_stats`, `fit` (each step's loss and trace) and `params`. The verdict of `diagnose` is in
    `attrs`. Draws that are not `ok` bring a `ConvergenceWarning`. Unless their R-hat shows why,
    they form one chain, which has none.

    Args:
        kernel: One of this package's kernels, or NumPyro's `SVI`.
        result: What its `fit` or `run` returned, or the state after a loop of `update`.
        *args: The arguments that were fitted.
        refine: As in `diagnose`. False gives the guide's own draws.
        num_samples: How many draws to give, over four chains. With fewer than the default, ArviZ
            may find too few effective ones.
        max_seconds: As in `diagnose`.
        rng_key: Decides the draws. The default is a fixed key.
        coords: Labels, by dimension. Plates are dimensions already.
        dims: By site, a name for every axis, or for every axis that is not a plate.
        var_names: The latent and deterministic sites to keep. The default is all of them.
        factors: By `factor`, where that is unclear: the observed site with whose rows it counts
            in `log_likelihood`, True if it has rows of its own, or False if it is a penalty.
        log_likelihood: Whether to include that group.
        posterior_predictive: Whether to include that group.
        prior: Whether to add the groups `prior` and `prior_predictive`.
        log_prior: Whether to add that group, for power-scaling sensitivity.
        resample: Whether to move the draws towards the posterior by Pareto-smoothed importance
            resampling, in place of chains. Some draws may then appear more than once.
        progress_bar: Whether to show progress.
        **kwargs: The keyword arguments that were fitted.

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
        log_prior=log_prior,
        resample=resample,
    )
    if resample and refine:
        raise ValueError("resample and refine are two ways to correct the draws. Choose one.")
    deadline = deadline_after(max_seconds)
    rng_key, refine = as_key(rng_key), False if resample else refine
    fitted = restore(kernel, result, args, kwargs, replicates=posterior_predictive or prior)
    traced, description = fitted.traced, fitted.traced.description
    observations = read_observations(fitted.call, traced, factors or {}, is_strict=log_likelihood)
    variables = description.of_kind("continuous", "discrete", "deterministic")
    shown = variables | {name: description.sites[name] for name in observations}
    labels = Labels(shown, observations, coords or {}, dims or {})
    names, shapes = tuple(select(variables, var_names)), traced.density.shapes
    sampled = tuple(name for name in observations if name in shapes["replica"])
    terms = tuple((name, each.terms) for name, each in observations.items())
    penalties = description.of_kind("factor").keys() - {n for _, own in terms for n in own}
    priors = (*description.latents, *sorted(penalties)) * log_prior
    wanted = Wanted(names, terms * log_likelihood, sampled * posterior_predictive, priors)
    labels.dims |= {name: [] for name in penalties if name in priors}
    warn_of_unsampled({n: why for n, why in traced.unsampled.items() if n in observations})

    of_prior = _prior_program(fitted, names, sampled) if prior else None
    sizes = {
        "posterior": {name: shapes["value"][name] for name in names},
        "log_likelihood": {name: shapes["log_prob"][name] for name, _ in wanted.terms},
        "log_prior": {name: shapes["log_prob"][name] for name in priors},
        "posterior_predictive": {name: shapes["replica"][name] for name in wanted.replicas},
    }
    check_memory(sizes | (of_prior.shapes if of_prior else {}), num_samples, _HOW_TO_ASK_FOR_LESS)

    with tqdm(disable=not progress_bar, leave=False) as bar, on_the_host():
        request = Request.of(result, rng_key, refine, None, max_seconds)
        posterior = assess(fitted, request, deadline, bar)
        report = Diagnosis.of(
            posterior, fitted.draws, result, functools.partial(dic, fitted, rng_key)
        )
        if posterior.chains:
            draws = _corrected(fitted, posterior, num_samples, bool(wanted.replicas), bar)
        else:
            draws = _own(fitted, posterior, report, rng_key, num_samples, resample)
        bar.set_description_str("exporting")
        bar.reset((count := draws.num_draws) * (1 + prior))
        given = fitted.call, draws.joint, fitted.draws.held, wanted, rng_key, draws.inputs, count
        groups = collect(_unmasked(quantities(*given), observations), count, bar)
        if of_prior:
            own = seeds(rng_key, 2, np.arange(count))
            chunks = each_draw(fitted.call, of_prior, of_prior.width, [(own,)])
            groups |= collect(_unmasked(chunks, observations), count, bar)

    stats = {"lp": total(groups.pop("sample_stats")["lp"]), **draws.stats}
    # Chains that have not mixed show it themselves. Other faults would not show in an R-hat.
    shows_faults = posterior.chains and not posterior.chains.have_mixed
    num_chains = math.gcd(count, NUM_CHAINS) if report.ok or shows_faults else 1
    if not posterior.chains:
        stats |= {"log_p": stats["lp"], "log_q": stats["lp"] - stats.pop("log_weight")}
        if report.ok:
            rng = np.random.default_rng([*keys.words_of(rng_key), 3])
            stats |= _as_transitions(stats["lp"], sum(map(len, fitted.draws.tracked.values())), rng)
            _deal([stats, *groups.values()], groups["posterior"], num_chains, rng)
    if not report.ok:
        warn_of_draws(f"{report.finding}. {' '.join(report.advice)}")
    observed = {
        n: each.unmasked(each.value[None])[0]
        for n, each in observations.items()
        if each.value is not None
    }
    attrs = _verdict(report) | {"resampled": int(resample), "refined": int(bool(posterior.chains))}
    datasets = {
        **{group: labels.dataset(arrays, num_chains) for group, arrays in groups.items()},
        "observed_data": labels.dataset(observed),
        **_records(
            result, {name: values.reshape(num_chains, -1) for name, values in stats.items()}
        ),
        "params": params_dataset(fitted.params, tuple(description.names_of("param", "mutable"))),
    }
    if num_fitted := sum(
        map(np.size, jax.tree.leaves([fitted.params.get(n) for n in description.names_of("param")]))
    ):
        attrs["loo_note"] = datasets.get("log_likelihood", xarray.Dataset()).attrs["loo_note"] = (
            f"LOO and WAIC are optimistic: {num_fitted:,} param values were fitted to these data, "
            "and are the same in every draw. Each can add about a nat."
        )
    datasets["posterior"].attrs[ATTRIBUTE] = Record.of(traced, coords or {}).as_text()
    datasets = {name: data for name, data in datasets.items() if data}
    root = xarray.Dataset(attrs=attrs | {"distinct_draws": draws.num_distinct})
    return xarray.DataTree.from_dict({"/": root, **datasets})


class _Chosen(NamedTuple):
    """The draws to export, as inputs of `joint`."""

    joint: Joint
    inputs: Iterable[HostArrays]
    num_draws: int
    stats: HostArrays
    num_distinct: int


def _corrected(
    fitted: Fitted, posterior: Posterior, count: int, replicates: bool, bar: tqdm
) -> _Chosen:
    assert posterior.chains and posterior.packing
    latents, stats = posterior.chains.take(count, Budget(bar, math.inf))
    count, stats = len(latents) * latents.shape[1], {n: v.ravel() for n, v in stats.items()}
    is_unconstrained = isinstance(fitted.draws, MappedDraws)
    joint = fitted.draws.joint if is_unconstrained else fitted.retraced(replicates=replicates)[1]
    inputs = posterior.packing.split(latents.reshape(count, -1))
    return _Chosen(joint, [inputs], count, stats, count)


def _own(
    fitted: Fitted,
    posterior: Posterior,
    report: Diagnosis,
    rng_key: jax.Array,
    count: int,
    resample: bool,
) -> _Chosen:
    if resample and report.khat >= report.khat_threshold:
        raise ValueError(
            f"Resampling needs a Pareto k-hat below {report.khat_threshold}, and this fit has "
            f"{report.khat:.2f}. {' '.join(report.advice)}"
        )
    draws, log_weights, ids = fitted.draws, posterior.weights.log_weights, np.arange(count)
    if len(more := np.arange(len(log_weights), count * (POOL_FACTOR if resample else 1))):
        log_weights = np.concatenate([log_weights, *(own for own, _ in draws.weigh(rng_key, more))])
    if resample:
        ids = resample_indices(log_weights, count, np.random.default_rng(keys.words_of(rng_key)))
    stats = {"log_weight": log_weights[ids]}
    return _Chosen(draws.joint, draws.inputs(rng_key, ids), count, stats, len(np.unique(ids)))


def _as_transitions(lp: np.ndarray, size: int, rng: np.random.Generator) -> HostArrays:
    """Independent draws as paths of no steps, so that every `ok` export has these."""
    energy, zeros = rng.chisquare(max(size, 1), len(lp)) / 2 - lp, np.zeros(len(lp), int)
    return {"diverging": zeros > 0, "energy": energy, "step_size": 0.0 * zeros, "n_steps": zeros}


def _deal(
    groups: list[HostArrays], posterior: HostArrays, num_chains: int, rng: np.random.Generator
) -> None:
    """Independent draws have no order. They are shuffled if theirs looks unmixed by chance."""
    small = {
        n: v for n, v in posterior.items() if v.dtype.kind == "f" and 0 < v[0].size <= SMALL_SITE
    }
    order = first = np.arange(len(groups[0]["lp"]))
    for _ in range(8 if len(order) >= NUM_DRAWS and num_chains > 1 else 0):
        dealt = {
            n: v[order].reshape(num_chains, len(v) // num_chains, -1) for n, v in small.items()
        }
        if all(site.suffices for site in mixing_of(dealt).values()):
            break
        order = rng.permutation(first)
    for arrays in groups if order is not first else ():
        for name, values in arrays.items():
            arrays[name] = values[order]


def _unmasked(
    chunks: Iterable[Groups], observations: Mapping[str, Observation]
) -> Iterator[Groups]:
    for chunk in chunks:
        for arrays in (arrays for group, arrays in chunk.items() if group != "sample_stats"):
            arrays |= {n: observations[n].unmasked(arrays[n]) for n in arrays.keys() & observations}
        yield chunk


def _prior_program(fitted: Fitted, names: Sequence[str], sampled: Sequence[str]) -> Staged:
    """From a seed to a run of the model that draws its own latents."""
    run = fitted.traced.run.but(rows=fitted.traced.description.all_rows)

    def draw(seed: jax.Array) -> dict[str, Arrays]:
        own, *others = jax.random.split(keys.point_key(seed, 0, "iid"), 1 + len(sampled))
        trace = run.trace(own)
        return {
            "prior": {name: jnp.asarray(trace[name]["value"]) for name in names},
            "prior_predictive": {
                n: replicate(trace[n], k) for n, k in zip(sampled, others, strict=True)
            },
        }

    try:
        return stage(draw, SEED)
    except NotImplementedError as error:
        raise ValueError(
            "The prior cannot be drawn from, as when it is improper. Leave out prior=True."
        ) from error


def _records(result: SVIRunResult, stats: HostArrays) -> dict[str, xarray.Dataset]:
    steps = {
        "loss": result.losses,
        **(result.trace._asdict() if isinstance(result, Result) else {}),
    }
    return {
        "sample_stats": xarray.Dataset(
            {name: (SAMPLE_DIMS, value) for name, value in stats.items()},
            sample_coords(*next(iter(stats.values())).shape),
        ),
        "fit": xarray.Dataset(
            {name: ("step", np.array(values)) for name, values in steps.items()},
            {"step": np.arange(len(steps["loss"]))},
        ),
    }


def _verdict(report: Diagnosis) -> dict[str, Any]:
    names = ("status", "khat", "khat_sd", "khat_threshold", "kl")
    estimates = ("elbo", "elbo_se", "log_evidence", "log_evidence_se")
    attrs = {name: getattr(report, name) for name in (*names, *estimates)}
    attrs["verdict"] = report.verdict.value
    # netCDF stores neither booleans nor None.
    if report.converged is not None:
        attrs["converged"] = int(report.converged)
    return {"inference_library": "numpyro_yoaso", "ok": int(report.ok), **attrs}
