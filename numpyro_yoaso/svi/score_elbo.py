"""The score-function (black-box) estimator of the ELBO's gradient."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax.lax import stop_gradient
from numpyro import handlers
from numpyro.infer import ELBO
from numpyro.primitives import CondIndepStackFrame
from numpyro.util import check_model_guide_match

from numpyro_yoaso.core import chunks
from numpyro_yoaso.core.compat import Message
from numpyro_yoaso.core.jaxprs import shape_of, sources
from numpyro_yoaso.core.layout import Params
from numpyro_yoaso.core.options import check_count, check_flags
from numpyro_yoaso.density.dependence import Rows, follow_rows
from numpyro_yoaso.density.sites import (
    base_distribution,
    batch_shape,
    is_latent,
    log_prob,
    sample_sites,
    scaled,
)

Site = Message
Sites = dict[str, Site]
Values = dict[str, jax.Array]
Plates = set[CondIndepStackFrame]
_Particle = tuple[jax.Array, Values, Values, dict[str, Any]]


class _hold_draws(handlers.Messenger):
    """Cuts the gradient's path through the draws of the scored sites."""

    def __init__(self, fn: Callable, is_scored: Callable[[Site], bool]) -> None:
        super().__init__(fn)
        self.is_scored = is_scored

    def process_message(self, msg: Site) -> None:
        if msg["type"] == "control_flow":
            msg["args"] = tuple(
                _hold_draws(arg, self.is_scored) if callable(arg) else arg for arg in msg["args"]
            )

    def postprocess_message(self, msg: Site) -> None:
        if self.is_scored(msg):
            msg["value"] = stop_gradient(msg["value"])


def _plates(site: Site) -> Plates:
    return set(site["cond_indep_stack"])


def _plates_kept(
    terms: Callable[[Values], list[jax.Array]],
    values: Values,
    sites: list[Site],
    guide_trace: Sites,
) -> list[dict[str, Plates]]:
    """For each site's term: by draw that it depends on, the plates that provably confine it."""
    jaxpr, names = jax.make_jaxpr(terms)(values).jaxpr, sorted(values)
    causes = sources(jaxpr, [frozenset({name}) for name in names])
    kept: list[dict[str, Plates]] = [{name: set() for name in cause} for cause in causes]
    for name in names:
        for frame in _plates(draw := guide_trace[name]):
            axis = len(batch_shape(draw)) + frame.dim
            states = follow_rows(jaxpr, [Rows(axis) if n == name else None for n in names])
            for site, state, term, found in zip(sites, states, jaxpr.outvars, kept, strict=True):
                if frame in _plates(site) and state == Rows(len(shape_of(term)) + frame.dim):
                    found[name].add(frame)
    return kept


def _influence(
    target: Site, sites: list[Site], kept: list[dict[str, Plates]], guide_trace: Sites
) -> list[Plates | None]:
    """For each site's term, the plates within which `target` affects it; None if it does not.

    A term depends on `target` also through the later draws that `target` steers.
    """
    reach = {target["name"]: _plates(target)}

    def within(site: Site, causes: dict[str, Plates]) -> Plates | None:
        paths = [reach[name] & plates for name, plates in causes.items() if name in reach]
        return _plates(site).intersection(*paths) if paths else None

    for site, causes in zip(sites, kept, strict=True):
        is_draw = guide_trace.get(site["name"]) is site and is_latent(site)
        if is_draw and site is not target and (plates := within(site, causes)) is not None:
            reach[site["name"]] = plates
    return [within(site, causes) for site, causes in zip(sites, kept, strict=True)]


def _sum_outside(cost: jax.Array, plates: Plates) -> jax.Array:
    kept = {frame.dim for frame in plates}
    cost = cost.sum([dim for dim in range(-cost.ndim, 0) if dim not in kept], keepdims=True)
    return cost.reshape(cost.shape[cost.ndim + min(kept, default=0) :])


def _is_random(site: Site) -> bool:
    return is_latent(site) and not isinstance(base_distribution(site["fn"]), dist.Delta)


class Score_ELBO(ELBO):
    """The ELBO with score-function gradients, for any site, discrete or continuous.

    The gradient for a site is `grad log q(z) * (cost - baseline)` (Ranganath, Gerrish and Blei,
    2014). It works in NumPyro's `SVI` too.

    Args:
        num_particles: Draws in each estimate.
        rao_blackwell: Count as a site's cost only the terms that depend on it, element by element
            within plates whose rows provably do not interact. Otherwise the cost is the whole ELBO.
        baseline: Subtract the mean cost of the other particles, if there are any.
        pathwise: Differentiate through the sites that allow it, and score only the rest.
    """

    can_infer_discrete = True

    def __init__(
        self,
        num_particles: int = 1,
        *,
        rao_blackwell: bool = True,
        baseline: bool = True,
        pathwise: bool = False,
    ) -> None:
        check_count("num_particles", num_particles)
        check_flags(rao_blackwell=rao_blackwell, baseline=baseline, pathwise=pathwise)
        super().__init__(num_particles)
        self.vectorize_particles_fn = chunks.map_in_chunks
        self.rao_blackwell = rao_blackwell
        self.baseline = baseline
        self.pathwise = pathwise

    @property
    def is_plain_mean(self) -> bool:
        return not self.baseline or self.num_particles == 1

    def is_scored(self, site: Site) -> bool:
        """Whether a guide's site takes the score-function gradient."""
        return _is_random(site) and not (self.pathwise and site["fn"].has_rsample)

    def loss_with_mutable_state(
        self,
        rng_key: jax.Array,
        param_map: Params,
        model: Callable,
        guide: Callable,
        *args: Any,
        **kwargs: Any,
    ) -> dict[str, Any]:
        if not self.is_plain_mean:
            # A baseline is of use only from particles on the same minibatch.
            plate_key, rng_key = jax.random.split(rng_key)
            others = ["sample", "prng_key", "control_flow"]
            model = handlers.seed(model, plate_key, hide_types=others)
            guide = handlers.seed(guide, plate_key, hide_types=others)

        def run(key: jax.Array, values: Values) -> tuple[Sites, Sites]:
            model_key, guide_key = jax.random.split(key)
            params = jax.tree.map(lambda leaf: leaf, param_map)  # mutable sites write into it
            recorded = handlers.trace(
                handlers.substitute(handlers.seed(guide, guide_key), params | values)
            )
            # Outside the trace, since outer handlers see a finished site first.
            _hold_draws(recorded, self.is_scored)(*args, **kwargs)
            guide_trace = recorded.trace
            replayed = handlers.replay(handlers.seed(model, model_key), guide_trace)
            params |= _mutable_values(guide_trace)
            model_trace = handlers.trace(handlers.substitute(replayed, params)).get_trace(
                *args, **kwargs
            )
            return model_trace, guide_trace

        def particle(key: jax.Array) -> _Particle:
            return self._particle(lambda values: run(key, values))

        if self.num_particles == 1:
            stacked = jax.tree.map(lambda leaf: jnp.asarray(leaf)[None], particle(rng_key))
        else:
            draws = jax.random.split(rng_key, self.num_particles)
            stacked = self.vectorize_particles_fn(particle, draws)
        elbo, scores, costs, mutable = stacked
        loss = -elbo.mean()
        for name, score in scores.items():
            cost = stop_gradient(costs[name])
            if not self.is_plain_mean:
                cost = (cost - cost.mean(0)) * (len(cost) / (len(cost) - 1))
            loss -= jax.vmap(lambda s, c: jnp.sum((s - stop_gradient(s)) * c))(score, cost).mean()
        return {"loss": loss, "mutable_state": chunks.average(mutable) or None}

    def _particle(self, run: Callable[[Values], tuple[Sites, Sites]]) -> _Particle:
        """One draw's ELBO, each scored site's log q and cost, and the mutable state."""
        model_trace, guide_trace = run({})
        check_model_guide_match(model_trace, guide_trace)
        scored = {name: site for name, site in guide_trace.items() if self.is_scored(site)}
        sites = sample_sites(model_trace) + sample_sites(guide_trace)
        terms = self._terms(model_trace, guide_trace)
        elbo = sum((term.sum() for term in terms), jnp.zeros(()))
        scores = {name: site["fn"].log_prob(site["value"]) for name, site in scored.items()}
        costs = dict.fromkeys(scored, elbo)
        if self.rao_blackwell and scored:
            values = {name: site["value"] for name, site in guide_trace.items() if _is_random(site)}
            causes = _plates_kept(
                lambda values: self._terms(*run(values)), values, sites, guide_trace
            )
            for name, target in scored.items():
                affected = zip(terms, _influence(target, sites, causes, guide_trace), strict=True)
                sums = (
                    _sum_outside(term, plates) for term, plates in affected if plates is not None
                )
                costs[name] = sum(sums, jnp.zeros(()))
        return elbo, scores, costs, _mutable_values(guide_trace) | _mutable_values(model_trace)

    def _terms(self, model_trace: Sites, guide_trace: Sites) -> list[jax.Array]:
        terms = [scaled(site, log_prob(site)) for site in sample_sites(model_trace)]
        for site in sample_sites(guide_trace):
            if self.is_scored(site):
                # This term's own gradient has mean zero.
                log_q = stop_gradient(site["fn"].log_prob(site["value"]))
            else:
                log_q = log_prob(site)
            terms.append(-scaled(site, log_q))
        return terms


def _mutable_values(trace: Sites) -> Params:
    return {name: site["value"] for name, site in trace.items() if site["type"] == "mutable"}
