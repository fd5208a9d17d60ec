"""The default guide's view of a model on given data."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from numpyro import handlers
from numpyro.distributions import biject_to, constraints
from numpyro.distributions.util import sum_rightmost
from numpyro.infer import init_to_uniform

from numpyro_yoaso.core.chunks import chunk_size_for
from numpyro_yoaso.density.categories import DiscreteSite, discrete_sites
from numpyro_yoaso.density.description import Description
from numpyro_yoaso.density.enumeration import Group, find_groups
from numpyro_yoaso.density.runs import ModelRun
from numpyro_yoaso.density.sites import effective_mask, log_prob, sample_sites, scaled
from numpyro_yoaso.guides.discrete import MAX_FLIPS, DiscreteDraw
from numpyro_yoaso.guides.gaussian import Gaussian, split, within_plates


def turned(angle: Any, by: Any) -> jax.Array:
    return (angle + by + jnp.pi) % (2 * jnp.pi) - jnp.pi


@dataclasses.dataclass(frozen=True)
class Reading:
    """A model on its data, and how each of its latents is drawn.

    Attributes:
        groups: The discrete sites, by which of them interact.
        padded: The continuous latents with masked entries that nothing uses.
        turns: By circular latent, the angle that an unconstrained 0 stands for, if not 0. The cut
            in its circle lies opposite.
    """

    run: ModelRun
    description: Description
    gaussian: Gaussian
    groups: tuple[Group, ...] = ()
    padded: tuple[str, ...] = ()
    turns: dict[str, Any] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, run: ModelRun, description: Description, gaussian: Gaussian) -> "Reading":
        masked = [name for name, site in gaussian.sites.items() if site.is_masked]
        mutable, padded = description.names_of("mutable"), ()
        with handlers.block(), numpyro.validation_enabled(False):
            if masked or mutable:
                with jax.ensure_compile_time_eval():
                    # At random values, since equal ones such as zeros would hide a dependence.
                    trace = run.trace_with(init_to_uniform)
                    inputs = {
                        name: site["value"]
                        for name, site in trace.items()
                        if site["type"] != "deterministic" and not site.get("is_observed")
                    }
                    fixed = run.but(fixed=inputs)
                    padded = tuple(n for n in masked if fixed.ignores_masked_entries(trace[n]))  # type: ignore[assignment]
                run = run.but(fixed={name: inputs[name] for name in mutable})
            if not description.of_kind("discrete"):
                return cls(run, description, gaussian, (), padded)
            sites = discrete_sites(run, description)

            def densities(indices: dict[str, jax.Array]) -> dict[str, jax.Array]:
                free = {name: jnp.zeros(site.free_shape) for name, site in gaussian.sites.items()}
                return run.densities({s.name: s.value(indices[s.name]) for s in sites}, free)

            return cls(
                run, description, gaussian, find_groups(sites, description, densities), padded
            )

    @property
    def runs_model(self) -> bool:
        """Whether a draw depends on the data. A bound that is a number may come from them."""
        sites = self.gaussian.sites.values()
        return bool(self.groups) or any(site.is_masked or site.support is None for site in sites)

    @property
    def is_exact(self) -> bool:
        """Whether every discrete latent can be summed out."""
        return all(group.is_exact for group in self.groups)

    @property
    def is_mixture(self) -> bool:
        """Whether it has components, all of whose latents share one covariance matrix."""
        return bool(self.description.component_counts) and not self.gaussian.apart

    @property
    def _num_runs(self) -> int:
        return 1 + sum(group.num_runs if group.is_exact else MAX_FLIPS for group in self.groups)

    @property
    def values_per_draw(self) -> int:
        return (self.description.num_values + 1) * self._num_runs

    @property
    def values_on_all_rows(self) -> int:
        """`values_per_draw`, were nothing subsampled."""
        sizes = (
            math.prod(site.shape) * math.prod(f.size / f.batch for f in site.frames)
            for site in self.description.sites.values()
        )
        return round(sum(sizes) + 1) * self._num_runs

    @property
    def angles(self) -> list[str]:
        """The circular latents."""
        sites = self.gaussian.sites.items()
        return [name for name, site in sites if site.is_on(constraints.circular)]

    def with_turns(self, params: dict[str, Any], declare: bool = False) -> "Reading":
        """With the turns among `params`. If declared, an optimizer carries them along."""
        names = {name: f"{name}_{self.gaussian.prefix}_transport_turn" for name in self.angles}
        turns = {
            name: jax.lax.stop_gradient(numpyro.param(key, params[key]) if declare else params[key])
            for name, key in names.items()
            if key in params
        }
        return dataclasses.replace(self, turns=turns)

    def _given(self, run: ModelRun, free: dict[str, Any]) -> tuple[dict, DiscreteDraw]:
        """A trace at these continuous latents, and the discrete ones' posterior given them."""
        sites = {site.name: site for group in self.groups for site in group.sites}
        stand_ins = {
            name: jnp.zeros(self.description.sites[name].on(run.rows, site.shape), int)
            for name, site in sites.items()
        }

        def values(indices: dict[str, jax.Array]) -> dict[str, jax.Array]:
            return {name: site.value(indices[name]) for name, site in sites.items()}

        angles = {name: self._volume(name, None, free[name])[0] for name in self.turns}
        others = {name: value for name, value in free.items() if name not in angles}
        trace = run.trace(values(stand_ins) | angles, others)
        continuous = {name: trace[name]["value"] for name in free}
        return trace, DiscreteDraw(
            lambda indices: run.densities(continuous | values(indices)),
            stand_ins,
            trace,
            chunk_size_for(self.description.num_values),
        )

    def _volume(self, name: str, fn: Any, free: jax.Array) -> tuple[jax.Array, jax.Array]:
        """A latent's value, and what its unconstrained form adds to the log density."""
        site = self.gaussian.sites[name]
        transform = biject_to(site.support if fn is None else fn.support)
        value = transform(free)
        volume = transform.log_abs_det_jacobian(free, value)
        volume = sum_rightmost(volume, jnp.ndim(volume) - jnp.ndim(value) + site.event_dim)
        if name in self.turns:
            value = turned(value, self.turns[name])
        if name in self.padded and fn is not None:
            # Unused entries have no density, and would spread for ever. This gives them one.
            standard = sum_rightmost(dist.Normal().log_prob(free), site.free_event_dim)
            volume = jnp.where(effective_mask(fn), volume, standard)
        return value, volume

    def declare(
        self, free: dict[str, Any], plates: dict, run: ModelRun, takes_mode: bool = False
    ) -> dict[str, jax.Array]:
        """The guide's sites, given the continuous latents' unconstrained values."""
        values: dict[str, Any] = {}
        trace: dict = {}
        if self.runs_model:
            rows = {}
            for name, plate in plates.items():
                with plate as indices:
                    rows[name] = indices
            key = numpyro.prng_key() if self.description.subsampled else None
            trace, draw = self._given(run.but(rows=rows, key=key), free)
        for name, site in self.gaussian.sites.items():
            value, volume = self._volume(name, trace[name]["fn"] if trace else None, free[name])
            with within_plates(site, plates):
                delta = dist.Delta(value, -volume, site.event_dim, validate_args=False)
                values[name] = numpyro.sample(name, delta)
        for group in self.groups:
            if group.is_exact:
                values |= draw.exact(group, takes_mode)
            else:
                logits = {site.name: self._logits(site, plates) for site in group.sites}
                values |= draw.mean_field(group, logits, takes_mode)
        return values

    def logit_name(self, site: DiscreteSite) -> str:
        return f"{site.name}_{self.gaussian.prefix}_logits"

    def _logits(self, site: DiscreteSite, plates: dict) -> jax.Array:
        described = self.description.sites[site.name]
        event_dim = len(site.shape) - len(described.batch_shape) + 1
        shape = described.on(self.description.all_rows, site.shape)
        with within_plates(described, plates):
            start = jnp.zeros((*shape, site.size))
            return numpyro.param(self.logit_name(site), start, event_dim=event_dim)

    def log_density_terms(self, flat: jax.Array) -> list[jax.Array]:
        """Terms of the unconstrained latents' log density on all rows, the rest summed out."""
        return self.terms_of(split(flat, self.gaussian.shapes))

    def terms_of(self, free: dict[str, jax.Array]) -> list[jax.Array]:
        trace, draw = self._given(self.run.but(rows=self.description.all_rows), free)
        summed = {name for group in self.groups for name in group.factors}
        sites = [site for site in sample_sites(trace) if site["name"] not in summed]
        return [
            *(scaled(site, log_prob(site)) for site in sites),
            *(self._volume(name, trace[name]["fn"], value)[1] for name, value in free.items()),
            *map(draw.log_marginal, self.groups),
        ]

    def prior_terms_of(self, free: dict[str, jax.Array]) -> list[jax.Array]:
        trace, _ = self._given(self.run, free)
        return [log_prob(trace[name]) for name in free]

    @property
    def summary(self) -> str:
        """The guide's form without a transport map, in words."""
        joint = sum(map(math.prod, self.gaussian.joint.values()))
        parts = [f"full rank over {joint:,} latents"] * bool(joint)
        parts += [f"mean-field over {', '.join(self.gaussian.apart)}"] * bool(self.gaussian.apart)
        return "; ".join([*parts, *(group.summary for group in self.groups)])
