"""Draws of the discrete latents, with a log density whose gradient is unbiased."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax.lax import stop_gradient
from numpyro import handlers
from numpyro.distributions.util import sum_rightmost

from numpyro_yoaso.core.chunks import map_in_chunks
from numpyro_yoaso.density import markov
from numpyro_yoaso.density.categories import DiscreteSite
from numpyro_yoaso.density.enumeration import Densities, Group
from numpyro_yoaso.density.sites import batch_shape, effective_mask, scaled
from numpyro_yoaso.guides.gaussian import AUXILIARY

MAX_FLIPS = 512  # model runs a draw, for one site that is not summed exactly
_IMPOSSIBLE = 1e3  # nats


@dataclasses.dataclass(frozen=True)
class DiscreteDraw:
    """Draws discrete latents given the continuous ones, and declares each as a `Delta` site.

    Attributes:
        densities: The model's log densities, as a function of all the category indices.
        indices: Stand-ins for every discrete site; a group does not depend on the others'.
        trace: A run of the model on these rows, which tells each site's scale and mask.
        runs_at_once: How many runs of the model fit in memory together.
    """

    densities: Densities
    indices: dict[str, jax.Array]
    trace: dict
    runs_at_once: int

    def _steps(self, group: Group) -> tuple[jax.Array, jax.Array]:
        """The sum of the group's tables without any scale, and each row's scale."""
        tables = group.tables(lambda own: self.densities(self.indices | own), self.runs_at_once)
        first, total = group.sites[0].name, jnp.asarray(sum(tables.values()))
        scale = group.to_rows(first, self._scale(first)).mean(1)
        return total / scale.reshape(len(total), 1, 1, -1), scale

    def log_marginal(self, group: Group) -> jax.Array:
        """Terms of the log density of an exact group's factors, with the group summed out."""
        group = group.resized(self.indices)
        steps, scale = self._steps(group)
        rows = markov.log_total(steps) if group.is_chain else jax.nn.logsumexp(steps, 2)
        return scale * (rows.ravel() - self._padding(group))

    def _padding(self, group: Group) -> Any:
        """Each masked entry is uniform and independent of the rest, and is no part of the model."""
        total: Any = 0
        for site in group.sites:
            entries = math.prod(site.shape) // math.prod(batch_shape(self.trace[site.name]))
            masked = group.to_rows(site.name, ~self._is_counted(site.name)).sum(1)
            total += masked * (entries * math.log(site.size))
        return total

    def exact(self, group: Group, takes_mode: bool) -> dict[str, jax.Array]:
        """Draw a group from its posterior given the continuous latents.

        Then `log p - log q` does not depend on the draw, and its gradient is that of the model
        with the group summed out.
        """
        group, first = group.resized(self.indices), group.sites[0].name
        scale, (steps, _) = self._scale(first), self._steps(group)
        levels = None if takes_mode else self._levels(first, (len(steps), steps.shape[-1]))
        if group.is_chain:
            chosen, log_q = map(jnp.ravel, markov.draw_path(steps, levels))
        else:
            log_probs = jax.nn.log_softmax(steps[0, 0], 0)
            chosen = markov.pick(log_probs, None if levels is None else levels[0])
            log_q = jnp.where(jnp.arange(len(log_probs))[:, None] == chosen, log_probs, 0).sum(0)
        log_q += self._padding(group)
        spread = group.from_rows(first, log_q[:, None] * (group.num_rows / scale.size), scale.shape)
        drawn = group.indices(chosen)
        return {
            site.name: self._declare(site, drawn[site.name], spread if site.name == first else 0.0)
            for site in group.sites
        }

    def mean_field(self, group: Group, logits: dict, takes_mode: bool) -> dict[str, jax.Array]:
        """Draw each entry of a group by itself, from learned logits."""
        group = group.resized(self.indices)
        log_probs = {name: jax.nn.log_softmax(value) for name, value in logits.items()}
        drawn = {
            name: markov.pick(
                jnp.moveaxis(value, -1, 0),
                None if takes_mode else self._levels(name, value.shape[:-1]),
            )
            for name, value in log_probs.items()
        }
        values = {}
        for site in group.sites:
            log_q: Any = 0.0
            if numpyro.get_mask() is not False:
                entries = self._log_density(site, group, self.indices | drawn, log_probs[site.name])
                is_counted = self._is_counted(site.name)
                log_q = jnp.where(
                    is_counted, sum_rightmost(entries, entries.ndim - is_counted.ndim), 0
                )
            values[site.name] = self._declare(site, drawn[site.name], log_q)
        return values

    def _log_density(
        self, site: DiscreteSite, group: Group, indices: dict, log_probs: jax.Array
    ) -> jax.Array:
        """log q of each entry, carrying the whole gradient for the logits.

        Each entry is summed over exactly with the others held at their draws (local expectations;
        Titsias and Lazaro-Gredilla, 2015), which is unbiased however the entries interact. A large
        site does a random stretch of its entries at each step.
        """
        index, log_probs = indices[site.name].ravel(), log_probs.reshape(-1, site.size)
        count = min(index.size, max(1, MAX_FLIPS // site.size))
        entries = jnp.arange(count)
        if count < index.size:
            entries = (
                entries + jax.random.randint(numpyro.prng_key(), (), 0, index.size)
            ) % index.size
        drawn = self.densities(indices)

        def gain(flip: jax.Array) -> jax.Array:
            changed = index.at[entries[flip // site.size]].set(flip % site.size)
            terms = self.densities(indices | {site.name: changed.reshape(site.shape)})
            return jnp.asarray(sum(jnp.sum(terms[name] - drawn[name]) for name in group.factors))

        gains = stop_gradient(map_in_chunks(gain, jnp.arange(count * site.size), self.runs_at_once))
        gains = jnp.nan_to_num(gains, posinf=_IMPOSSIBLE, neginf=-_IMPOSSIBLE).reshape(count, -1)
        scale = self._scale(site.name).ravel()
        gains /= scale[entries // (index.size // scale.size), None]
        local = jnp.sum(jnp.exp(log_probs[entries]) * (log_probs[entries] - gains), 1)
        surrogate = (local - stop_gradient(local)) * (index.size / count)
        log_q = stop_gradient(jnp.take_along_axis(log_probs, index[:, None], 1)[:, 0])
        return log_q.at[entries].add(surrogate).reshape(site.shape)

    def _levels(self, name: str, shape: tuple[int, ...]) -> jax.Array:
        """Uniform noise for inverse CDFs, which suit stratified draws."""
        uniform = dist.Uniform().expand(shape).to_event()
        return numpyro.sample(f"_{name}_uniform", uniform, infer=AUXILIARY)

    def _scale(self, name: str) -> jax.Array:
        return scaled(self.trace[name], jnp.ones(batch_shape(self.trace[name])))

    def _is_counted(self, name: str) -> jax.Array:
        mask = effective_mask(self.trace[name]["fn"])
        # A scalar mask(False) marks a flat prior, whose latent does count.
        return jnp.broadcast_to(mask if jnp.ndim(mask) else True, batch_shape(self.trace[name]))

    def _declare(self, site: DiscreteSite, index: jax.Array, log_q: Any) -> jax.Array:
        in_model = self.trace[site.name]
        delta = dist.Delta(site.value(index), log_q, in_model["fn"].event_dim, validate_args=False)
        with handlers.scale(scale=scaled(in_model, 1.0)):
            return numpyro.sample(site.name, delta)
