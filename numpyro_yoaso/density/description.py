"""What a model's sites are, read from one abstract run: nothing is computed or compiled."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.distributions import biject_to, constraints
from numpyro.infer.util import helpful_support_errors

from numpyro_yoaso.density.runs import ModelRun
from numpyro_yoaso.density.sites import (
    base_distribution,
    batch_shape,
    effective_mask,
    is_discrete_latent,
    is_latent,
    log_prob,
    sample_sites,
)


class Frame(NamedTuple):
    """A plate. `batch` is below `size` if it is subsampled."""

    name: str
    size: int
    batch: int
    dim: int


@dataclasses.dataclass(frozen=True)
class Site:
    """A sample site, on one minibatch.

    Attributes:
        kind: `"continuous"`, `"discrete"` or `"observed"`.
        free_shape: That of a continuous latent on the unconstrained scale.
        support: A continuous latent's, or None if it holds bounds, which data or latents may set.
        is_masked: Whether an array masks some of its entries.
        is_flat: Whether its prior is improper.
    """

    name: str
    kind: str
    shape: tuple[int, ...]
    batch_shape: tuple[int, ...]
    event_dim: int
    frames: tuple[Frame, ...]
    free_shape: tuple[int, ...]
    support: Any
    is_masked: bool
    is_flat: bool

    @property
    def is_local(self) -> bool:
        """Whether it lies in a subsampled plate."""
        return any(frame.batch < frame.size for frame in self.frames)

    @property
    def free_event_dim(self) -> int:
        return self.event_dim + len(self.free_shape) - len(self.shape)

    def is_on(self, constraint: constraints.Constraint) -> bool:
        """Whether each entry has this support."""
        support = self.support
        while isinstance(support, constraints.independent):
            support = support.base_constraint
        return support is constraint

    def plate_at(self, axis: int) -> str | None:
        return next((f.name for f in self.frames if len(self.batch_shape) + f.dim == axis), None)

    def axis_of(self, plate: str | None, size: int) -> int | None:
        """The batch axis in that plate, or without one the first of that size."""
        axes = [i for i, length in enumerate(self.batch_shape) if length == size]
        return next((axis for axis in axes if self.plate_at(axis) == plate), None)

    def on(self, rows: dict[str, Any], shape: tuple[int, ...]) -> tuple[int, ...]:
        """`shape`, which starts with the batch axes, on these rows of the plates."""
        sizes = {
            len(self.batch_shape) + f.dim: len(rows[f.name]) for f in self.frames if f.name in rows
        }
        return tuple(sizes.get(axis, size) for axis, size in enumerate(shape))

    @property
    def full_shape(self) -> tuple[int, ...]:
        """`free_shape` on all the rows."""
        return self.on({frame.name: range(frame.size) for frame in self.frames}, self.free_shape)


@dataclasses.dataclass(frozen=True)
class Description:
    """A model on given data.

    Attributes:
        sites: The sample sites, in the model's order.
        others: The type of each other site, such as `"param"`.
        subsampled: The full size of each subsampled plate.
        component_counts: How many components it may be mixing; empty if it is no mixture.
    """

    sites: dict[str, Site]
    others: dict[str, str]
    subsampled: dict[str, int]
    component_counts: list[int]

    def of_kind(self, kind: str) -> dict[str, Site]:
        return {name: site for name, site in self.sites.items() if site.kind == kind}

    def names_of(self, site_type: str) -> list[str]:
        return [name for name, found in self.others.items() if found == site_type]

    @property
    def latents(self) -> dict[str, Site]:
        return {name: site for name, site in self.sites.items() if site.kind != "observed"}

    @property
    def all_rows(self) -> dict[str, np.ndarray]:
        return {name: np.arange(size) for name, size in self.subsampled.items()}

    @property
    def num_values(self) -> int:
        return sum(math.prod(site.shape) for site in self.sites.values())


def describe(run: ModelRun) -> Description:
    found = []
    with numpyro.validation_enabled(False):
        jax.eval_shape(lambda: found.append(describe_trace(run.trace_at_zero())))
    return found[0]


def takes_all_rows(run: ModelRun, subsampled: dict[str, int]) -> bool:
    """False for a model that is written for one batch size."""
    whole = run.but(rows={name: np.arange(size) for name, size in subsampled.items()})
    try:
        jax.eval_shape(lambda: [*map(log_prob, sample_sites(whole.trace_at_zero()))])
    except (TypeError, ValueError, AssertionError):
        return False
    return True


def describe_trace(trace: dict) -> Description:
    plates = {n: site for n, site in trace.items() if site["type"] == "plate"}
    sizes = {name: site["args"][0] for name, site in plates.items()}
    return Description(
        {site["name"]: _describe_site(site, sizes) for site in sample_sites(trace)},
        {name: site["type"] for name, site in trace.items() if site["type"] != "sample"},
        {name: size for name, size in sizes.items() if len(plates[name]["value"]) < size},
        _component_counts(trace),
    )


def _describe_site(site: dict, sizes: dict[str, int]) -> Site:
    fn, shape, support = site["fn"], tuple(np.shape(site["value"])), None
    kind = "discrete" if is_discrete_latent(site) else "continuous"
    kind, free_shape = kind if is_latent(site) else "observed", shape
    if kind == "continuous":
        with helpful_support_errors(site):
            free_shape = tuple(biject_to(fn.support).inverse_shape(shape))
        support = None if jax.tree.leaves(fn.support) else fn.support
    frames = tuple(
        Frame(f.name, sizes.get(f.name, f.size), f.size, f.dim) for f in site["cond_indep_stack"]
    )
    is_masked = bool(jnp.ndim(effective_mask(fn)))
    return Site(
        site["name"],
        kind,
        shape,
        batch_shape(site),
        fn.event_dim,
        frames,
        free_shape,
        support,
        is_masked,
        isinstance(base_distribution(fn), dist.ImproperUniform),
    )


def _component_counts(trace: dict) -> list[int]:
    sites = sample_sites(trace)
    # A mixture that is summed by hand shows only as weights, and a factor in place of data.
    observed = [base_distribution(site["fn"]) for site in sites if site["is_observed"]]
    has_factor = bool(observed) and all(isinstance(fn, dist.Unit) for fn in observed)
    counts = set()
    for site in sites:
        fn = base_distribution(site["fn"])
        if isinstance(fn, dist.MixtureSameFamily | dist.MixtureGeneral):
            counts.add(fn.mixture_size)
        elif is_discrete_latent(site):
            counts.add(_num_categories(fn))
        elif has_factor and is_latent(site) and isinstance(fn, dist.Dirichlet | dist.Beta):
            counts.add(fn.event_shape[0] if fn.event_shape else 2)
    return sorted(counts)


def _num_categories(fn: dist.Distribution) -> int:
    """0 if the distribution's shape does not tell."""
    if isinstance(fn, dist.BernoulliProbs | dist.BernoulliLogits):
        return 2
    if isinstance(fn, dist.CategoricalProbs | dist.CategoricalLogits):
        return jnp.shape(fn.probs)[-1]
    return fn.event_shape[-1] if fn.event_shape else 0
