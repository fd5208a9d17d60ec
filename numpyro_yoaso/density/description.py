"""What a model's sites are, apart from any numbers."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro.distributions import biject_to, constraints
from numpyro.infer.util import helpful_support_errors

from numpyro_yoaso.core.compat import Message, is_stacked
from numpyro_yoaso.core.layout import Shape
from numpyro_yoaso.density.arguments import is_array
from numpyro_yoaso.density.sites import (
    Trace,
    base_distribution,
    base_support,
    batch_shape,
    effective_mask,
    is_discrete_latent,
    is_latent,
    sample_sites,
)
from numpyro_yoaso.distributions.constraints import is_one_hot

Kind = Literal["continuous", "discrete", "observed", "factor", "deterministic"]


class Frame(NamedTuple):
    """A plate. `batch` is below `size` if the model subsamples it."""

    name: str
    size: int
    batch: int
    dim: int


@dataclasses.dataclass(frozen=True)
class Site:
    """A sample or deterministic site.

    Attributes:
        shape: That of its value, on the rows that were traced.
        free_shape: That of a continuous latent on the unconstrained scale.
        support: A continuous or one-hot latent's. None if it holds bounds, which may be data.
        is_masked: Whether an array masks some of its entries.
        family: The name of its distribution's class.
        is_enumerated: Whether `TraceEnum_ELBO` would sum it out, as it does in a scan unasked.
    """

    name: str
    kind: Kind
    shape: Shape
    batch_shape: Shape
    event_dim: int
    frames: tuple[Frame, ...]
    free_shape: Shape = ()
    support: constraints.Constraint | None = dataclasses.field(default=None, hash=False)
    is_masked: bool = False
    family: str = ""
    is_enumerated: bool = False

    @property
    def is_local(self) -> bool:
        """Whether it lies in a subsampled plate."""
        return any(frame.batch < frame.size for frame in self.frames)

    @property
    def free_event_dim(self) -> int:
        return self.event_dim + len(self.free_shape) - len(self.shape)

    @property
    def broadcast_shape(self) -> Shape:
        """That of its value, or wider where data broadcast against their distribution."""
        event = self.shape[len(self.shape) - self.event_dim :]
        return self.batch_shape + (() if self.kind == "factor" else event)

    @property
    def plates(self) -> set[str]:
        return {frame.name for frame in self.frames}

    def is_on(self, *kinds: constraints.Constraint) -> bool:
        """Whether each entry, or each row, has one of these supports."""
        return type(base_support(self.support)) in map(type, kinds)

    def plate_at(self, axis: int) -> str | None:
        return next((f.name for f in self.frames if len(self.batch_shape) + f.dim == axis), None)

    def on_all_rows(self, shape: Shape) -> Shape:
        """`shape`, which starts with the batch axes, were nothing subsampled."""
        sizes = {len(self.batch_shape) + f.dim: f.size for f in self.frames if f.batch < f.size}
        return tuple(sizes.get(axis, size) for axis, size in enumerate(shape))


@dataclasses.dataclass(frozen=True)
class Description:
    """A model on given data.

    Attributes:
        sites: In the model's order.
        others: The type of each other site, such as `"param"`.
        subsampled: The full size of each plate that the model subsamples.
        component_counts: How many components it may be mixing; empty if it is no mixture.
    """

    sites: dict[str, Site]
    others: dict[str, str]
    subsampled: dict[str, int]
    component_counts: tuple[int, ...]

    def __hash__(self) -> int:
        return hash(tuple(self.sites.values()))

    def of_kind(self, *kinds: Kind) -> dict[str, Site]:
        return {name: site for name, site in self.sites.items() if site.kind in kinds}

    def names_of(self, *types: str) -> list[str]:
        return [name for name, found in self.others.items() if found in types]

    @property
    def latents(self) -> dict[str, Site]:
        return self.of_kind("continuous", "discrete")

    @property
    def samples(self) -> dict[str, Site]:
        """The sites that have a density."""
        return self.of_kind("continuous", "discrete", "observed", "factor")

    @property
    def all_rows(self) -> dict[str, np.ndarray]:
        return {name: np.arange(size) for name, size in self.subsampled.items()}

    @property
    def num_values(self) -> int:
        return sum(math.prod(site.shape) for site in self.samples.values())

    @property
    def num_rows(self) -> int:
        """The length of its longest site."""
        return max((n for site in self.samples.values() for n in site.batch_shape), default=1)


def describe(trace: Trace, batches: Mapping[str, Frame] | None = None) -> Description:
    """`batches` has the plates that the model would subsample, if the trace has other rows."""
    plates = (site for site in trace.values() if site["type"] == "plate")
    subsampled = {
        p["name"]: Frame(p["name"], int(p["args"][0]), len(p["value"]), 0)
        for p in plates
        if len(p["value"]) < p["args"][0]
    } | dict(batches or {})
    described = (_describe_site(site, subsampled) for site in trace.values())
    return Description(
        {site.name: site for site in described if site},
        {n: s["type"] for n, s in trace.items() if s["type"] not in ("sample", "deterministic")},
        {name: frame.size for name, frame in subsampled.items()},
        _component_counts(trace),
    )


def _describe_site(site: Message, subsampled: Mapping[str, Frame]) -> Site | None:
    name, value = site["name"], site["value"]
    if site["type"] not in ("sample", "deterministic"):
        return None
    frames = tuple(
        subsampled.get(f.name, Frame(f.name, int(f.size), int(f.size), 0))._replace(dim=f.dim)
        for f in site["cond_indep_stack"]
    )
    if site["type"] == "deterministic":
        if not (is_array(value) or jnp.isscalar(value)):
            return None
        return _describe_deterministic(site, frames)

    fn, shape, free_shape, support = site["fn"], _shape(np.shape(value)), (), None
    kind: Kind = "factor" if isinstance(base_distribution(fn), dist.Unit) else "observed"
    if is_latent(site):
        kind = "discrete" if is_discrete_latent(site) else "continuous"
    if kind == "continuous":
        with helpful_support_errors(site):
            free_shape = biject_to(fn.support).inverse_shape(shape)
        support = None if jax.tree.leaves(fn.support) else fn.support
    elif kind == "discrete" and is_one_hot(own := base_distribution(fn).support):
        support = own
    return Site(
        name,
        kind,
        shape,
        _shape(batch_shape(site)),
        fn.event_dim,
        frames,
        _shape(free_shape),
        support,
        is_masked=bool(jnp.ndim(effective_mask(fn))),
        family=type(base_distribution(fn)).__name__,
        is_enumerated=fn.has_enumerate_support
        and bool(site["infer"].get("enumerate") or is_stacked(site)),
    )


def _shape(sizes: tuple[int, ...]) -> Shape:
    """NumPy's integers, which may size a plate, are no keys for JAX."""
    return tuple(map(int, sizes))


def _describe_deterministic(site: Message, frames: tuple[Frame, ...]) -> Site:
    """It does not say how many event axes it has, so it gets the fewest that fit its plates."""
    shape = _shape(np.shape(site["value"]))
    for event_dim in range(len(shape)):
        batch = shape[: len(shape) - event_dim]
        if all(-f.dim <= len(batch) and batch[f.dim] == f.size for f in site["cond_indep_stack"]):
            return Site(site["name"], "deterministic", shape, batch, event_dim, frames)
    return Site(site["name"], "deterministic", shape, shape, 0, ())


def _component_counts(trace: Trace) -> tuple[int, ...]:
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
    return _shape(tuple(sorted(counts)))


def _num_categories(fn: dist.Distribution) -> int:
    """0 if the distribution's shape does not tell."""
    if isinstance(fn, dist.BernoulliProbs | dist.BernoulliLogits):
        return 2
    if isinstance(fn, dist.CategoricalProbs | dist.CategoricalLogits):
        return jnp.shape(fn.probs)[-1]
    return fn.event_shape[-1] if fn.event_shape else 0
