"""The default guide's view of a model on given data."""

import dataclasses

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from numpyro import handlers
from numpyro.distributions import biject_to, constraints

from numpyro_yoaso.core.keys import constant_key
from numpyro_yoaso.core.layout import Params, Shape
from numpyro_yoaso.core.staging import Compiler
from numpyro_yoaso.density.density import Arrays, Traced, trace_density
from numpyro_yoaso.density.description import Description
from numpyro_yoaso.density.groups import Variable
from numpyro_yoaso.density.inputs import turn_of
from numpyro_yoaso.density.joint import Joint, Treatment
from numpyro_yoaso.density.runs import ModelRun, init_near_zero
from numpyro_yoaso.density.sites import log_volume, turned
from numpyro_yoaso.guides.gaussian import AUXILIARY, Gaussian, Plates, within_plates
from numpyro_yoaso.guides.mean_field import MAX_FLIPS, draw_mean_field


@dataclasses.dataclass(frozen=True)
class Reading:
    """A model on its data, and how each of its latents is drawn. Unlike a trace, it pickles."""

    run: ModelRun
    description: Description
    gaussian: Gaussian
    treatment: Treatment

    @classmethod
    def of(cls, call: Compiler, traced: Traced, gaussian: Gaussian) -> Reading:
        run = traced.run
        if names := traced.description.names_of("mutable"):
            # A network that is given its parameters needs its state too.
            with jax.ensure_compile_time_eval(), numpyro.validation_enabled(False):
                trace = run.trace_from(constant_key(), init_near_zero)
            run = run.but(fixed={name: trace[name]["value"] for name in names})
        treatment = Treatment.of(call, traced, on_batches=True)
        return cls(run, traced.description, gaussian, treatment)

    @property
    def runs_model(self) -> bool:
        """Whether a draw depends on the data. A bound that is a number may come from them."""
        sites = self.description.of_kind("continuous").values()
        return bool(self.treatment.groups) or any(s.is_masked or s.support is None for s in sites)

    @property
    def num_runs(self) -> int:
        """Those of the model in one draw."""
        return 1 + sum(group.num_runs or MAX_FLIPS for group in self.treatment.groups)

    @property
    def turn_names(self) -> dict[str, str]:
        """By circular latent, the parameter with the angle that an unconstrained 0 stands for."""
        sites = self.description.of_kind("continuous").items()
        prefix, circular = self.gaussian.prefix, constraints.circular
        return {n: f"{n}_{prefix}_transport_turn" for n, site in sites if site.is_on(circular)}

    def turns(self, params: Params) -> Arrays:
        """Those among `params`, as inputs of the density."""
        return {
            turn_of(name): params[key] for name, key in self.turn_names.items() if key in params
        }

    def declare(
        self, free: Arrays, plates: Plates, params: Params, takes_mode: bool = False
    ) -> Arrays:
        """The guide's sites, given the continuous latents' unconstrained values."""
        sites, inputs = self.description.latents, free | self.turns(params)
        if not self.runs_model:
            return {name: self._plain(name, inputs, plates) for name in sites}

        rows = {}
        for frame in (f for site in sites.values() for f in site.frames if f.batch < f.size):
            with plates(frame) as indices:
                rows[frame.name] = indices
        own = {name: params[name] for name in self.description.others if name in params}
        run = self.run.but(rows=rows, fixed={**self.run.fixed, **own})
        density = trace_density(run, all_rows=False).density
        joint, levels = Joint(density, self.treatment), None if takes_mode else _levels
        completed, log_q, _ = joint.complete(inputs, levels)
        inputs = {name: jnp.asarray(value) for name, value in completed.items()}
        for group in (group for group in self.treatment.groups if not group.is_exact):
            logits = {v.name: self._logits(v, plates) for v in group.variables}
            values, masses = draw_mean_field(density, group, inputs, logits, levels)
            inputs, log_q = inputs | values, log_q | masses

        found = density.only("value", "volume", "mask", "scale", of=sites)(inputs)
        log_q |= {name: -volume for name, volume in joint.volumes(inputs, found).items()}
        for name, site in sites.items():
            delta = dist.Delta(
                found["value"][name], log_q[name], site.event_dim, validate_args=False
            )
            # A discrete draw's probability cancels the model's term for it, and so has its scale.
            scale = handlers.scale(scale=found["scale"].get(name, 1.0))
            with scale if site.kind == "discrete" else within_plates(site, plates):
                numpyro.sample(name, delta)
        return found["value"]

    def _plain(self, name: str, inputs: Arrays, plates: Plates) -> jax.Array:
        site = self.description.sites[name]
        value = (transform := biject_to(site.support))(inputs[name])
        value = turned(value, inputs[turn_of(name)]) if turn_of(name) in inputs else value
        volume = log_volume(transform, inputs[name], site.event_dim)
        with within_plates(site, plates):
            return numpyro.sample(
                name, dist.Delta(value, -volume, site.event_dim, validate_args=False)
            )

    def logit_name(self, name: str) -> str:
        return f"{name}_{self.gaussian.prefix}_logits"

    def _logits(self, variable: Variable, plates: Plates) -> jax.Array:
        site, categories = self.description.sites[variable.name], variable.categories
        shape = (*site.on_all_rows(categories.shape_in(site.shape)), categories.size)
        with within_plates(site, plates):
            event_dim = len(shape) - len(site.batch_shape)
            return numpyro.param(self.logit_name(site.name), jnp.zeros(shape), event_dim=event_dim)

    @property
    def summary(self) -> str:
        """The guide's form without a transport map, in words."""
        joint, apart = self.gaussian.joint.size, self.gaussian.apart.shapes
        parts = [f"full rank over {joint:,} latents"] * bool(joint)
        parts += [f"mean-field over {', '.join(apart)}"] * bool(apart)
        return "; ".join([*parts, *(group.summary for group in self.treatment.groups)])


def _levels(name: str, shape: Shape) -> jax.Array:
    uniform = dist.Uniform().expand(shape).to_event()
    return numpyro.sample(f"_{name}_uniform", uniform, infer=AUXILIARY)
