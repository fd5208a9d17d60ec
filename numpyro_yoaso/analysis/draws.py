"""A guide's own draws, with their importance weights. Each has a number, and can be made again."""

import abc
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro import handlers
from numpyro.infer.autoguide import AutoLaplaceApproximation

from numpyro_yoaso.analysis import checks
from numpyro_yoaso.analysis.batches import each_draw, seeds
from numpyro_yoaso.analysis.comparison import Comparison
from numpyro_yoaso.core import keys
from numpyro_yoaso.core.chunks import block_sums, total
from numpyro_yoaso.core.compat import Message, latent_site_name
from numpyro_yoaso.core.jaxprs import cost_of
from numpyro_yoaso.core.layout import Packing, Params
from numpyro_yoaso.core.staging import Compiler, Staged, stage
from numpyro_yoaso.density import sites
from numpyro_yoaso.density.density import SEED, Arrays, Density, Traced
from numpyro_yoaso.density.gradients import LANES, Flat, Gradients
from numpyro_yoaso.density.joint import Joint, Treatment
from numpyro_yoaso.density.runs import ModelRun
from numpyro_yoaso.guides import AutoMixed
from numpyro_yoaso.guides.reading import Reading
from numpyro_yoaso.guides.stock import parts_of
from numpyro_yoaso.guides.transported import Transported, record_among
from numpyro_yoaso.laplace.pullback import HostMap

_TRACKED = 256  # entries of a site
_BLOCK = 2 * LANES  # draws that share a stream of noise
HostArrays = dict[str, np.ndarray]


class GuideDraws(abc.ABC):
    """What the analysis needs of a guide.

    Attributes:
        joint: The model, on the inputs that a draw gives.
        held: Its inputs that no draw changes.
        tracked: By continuous site, the unconstrained entries whose draws are looked at.
        cost: About how many nanoseconds it takes to weigh one.
        identity: Equal for the same draws of the same model.
        point_masses: The continuous latents that the guide holds at one value.
        discrete: The discrete latents that it draws, and that are not summed out.
        approximated: Those of them that are not from their exact posterior.
        mean_field: Those again, if the guide is the default one.
    """

    joint: Joint
    held: Arrays
    cost: float
    identity: object
    point_masses: tuple[str, ...] = ()
    discrete: tuple[str, ...] = ()
    approximated: tuple[str, ...] = ()
    mean_field: tuple[str, ...] = ()

    def __init__(self, traced: Traced) -> None:
        continuous = traced.description.of_kind("continuous").items()
        sizes = {name: math.prod(site.free_shape) for name, site in continuous}
        counts = {name: min(size, _TRACKED) for name, size in sizes.items() if size}
        self.tracked = {n: np.arange(count) * sizes[n] // count for n, count in counts.items()}
        self._shapes = {name: site.free_shape or (1,) for name, site in continuous}

    def comparison(
        self, name: str, own: np.ndarray, better: np.ndarray, weights: np.ndarray | None = None
    ) -> Comparison:
        """Of a site's tracked entries."""
        indices = np.transpose(np.unravel_index(self.tracked[name], self._shapes[name]))
        weights = np.full(len(better), 1 / len(better)) if weights is None else weights
        return Comparison(own, better, weights, [",".join(map(str, index)) for index in indices])

    @abc.abstractmethod
    def inputs(self, rng_key: jax.Array, ids: np.ndarray) -> Iterator[HostArrays]:
        """These draws, some at a time."""

    @abc.abstractmethod
    def weigh(self, rng_key: jax.Array, ids: np.ndarray) -> Iterator[tuple[np.ndarray, HostArrays]]:
        """Their log weights and their tracked entries, some at a time."""

    @abc.abstractmethod
    def unconstrained(self, inputs: HostArrays) -> HostArrays:
        """The continuous latents of some draws."""

    def flat(self, rng_key: jax.Array, packing: Packing, count: int) -> np.ndarray:
        """The first draws of the unconstrained latents."""
        chunks = map(self.unconstrained, self.inputs(rng_key, np.arange(count)))
        rows = (np.hstack([c[n].reshape(len(c[n]), -1) for n in packing.shapes]) for c in chunks)
        return np.vstack([*rows])


class MappedDraws(GuideDraws):
    """Those of the default guide, which is a map from noise, and needs no program of its own."""

    def __init__(self, call: Compiler, traced: Traced, reading: Reading, params: Params) -> None:
        super().__init__(traced)
        gaussian, self.packing = reading.gaussian, reading.gaussian.packing
        self.joint, self.held = Joint(traced.density, reading.treatment), reading.turns(params)
        self.gradients = Gradients(call, Flat(self.joint, self.held, self.packing))
        own = {n: np.asarray(v) for n, v in params.items() if n not in traced.description.others}
        self._affine = gaussian.affine(own)
        self._transported = Transported.among(own, gaussian.prefix)
        self.record = record_among(own, gaussian.prefix)
        self.map = HostMap(self._transported.transport) if self._transported else None
        self.cost = self.gradients.cost + (self.map.cost / 2 if self.map else 0)
        self.identity = self.joint.only(), own
        largest = max(len(self.map.transport.fields) if self.map else 0, self.packing.size)
        self._at_once = int(np.clip(2**19 // largest // LANES, 1, 32)) * LANES

    def _draw(self, rng_key: jax.Array, ids: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The flat latents, and their log density under the guide."""
        words, shape = keys.words_of(rng_key), (_BLOCK, self.packing.size)
        for some in np.split(ids, range(self._at_once, len(ids), self._at_once)):
            blocks, which = np.unique(some // _BLOCK, return_inverse=True)
            streams = (np.random.default_rng([*words, 0, block]) for block in blocks)
            noise = np.array([rng.standard_normal(shape, self.gradients.dtype) for rng in streams])
            noise = noise[which, some % _BLOCK]
            latents, volume = self._affine(noise), self._affine.volume
            if self._transported:
                latents, more = self._transported(latents, self.map)
                volume = volume + more.astype(float)
            yield latents, -total(noise**2) / 2 - shape[1] * np.log(2 * np.pi) / 2 - volume

    def inputs(self, rng_key: jax.Array, ids: np.ndarray) -> Iterator[HostArrays]:
        return (self.packing.split(latents) for latents, _ in self._draw(rng_key, ids))

    def weigh(self, rng_key: jax.Array, ids: np.ndarray) -> Iterator[tuple[np.ndarray, HostArrays]]:
        places = {name: self.packing.entries[name].ravel()[at] for name, at in self.tracked.items()}
        for latents, log_q in self._draw(rng_key, ids):
            yield (
                self.gradients(latents)[0] - log_q,
                {n: latents[:, at] for n, at in places.items()},
            )

    def unconstrained(self, inputs: HostArrays) -> HostArrays:
        return inputs


class TracedGuide(NamedTuple):
    """Any guide, as a function of a seed.

    Attributes:
        program: It gives each site's value, and its log density.
        scale: One on the whole guide, such as 1/N. It sets the units of the loss and nothing
            else, and so is divided out.
        deltas: The sites that are functions of the others.
        mean_field: The default guide's sites of that kind. None for any other guide.
    """

    program: Staged
    scale: float
    deltas: tuple[str, ...]
    mean_field: tuple[str, ...] | None

    @property
    def shapes(self) -> dict[str, jax.ShapeDtypeStruct]:
        return self.program.shapes["value"]

    @classmethod
    def of(cls, call: Compiler, guide: Callable, run: ModelRun) -> TracedGuide:
        # Called as a guide, AutoLaplaceApproximation yields only its mode.
        laplace = (part for part in parts_of(guide) if isinstance(part, AutoLaplaceApproximation))
        normals = {latent_site_name(part): part.get_posterior(run.fixed) for part in laplace}
        deltas: list[str] = []
        scales: list[jax.Array | None] = []

        def draw(seed: jax.Array) -> dict[str, Arrays]:
            own = _AfterFit(checks.with_fitted_params(guide, run.fixed), normals)
            trace = run.but(model=sites.observe_numbers(own)).trace(keys.point_key(seed, 0, "iid"))
            found = sites.sample_sites(trace)
            deltas.extend(
                s["name"] for s in found if isinstance(sites.base_distribution(s["fn"]), dist.Delta)
            )
            scales.extend(site["scale"] for site in found)
            is_common = scales and all(s is not None and jnp.ndim(s) == 0 for s in scales)
            return {
                "value": {s["name"]: jnp.asarray(s["value"]) for s in found if sites.is_latent(s)},
                "log_q": {s["name"]: sites.scaled(s, sites.log_prob(s)) for s in found},
                "scale": {"all": jnp.asarray(scales[0], float)} if is_common else {},
            }

        program, scale = stage(draw, SEED), 1.0
        if program.shapes["scale"]:
            scale = float(
                call(Staged.__call__, program.only(lambda o: o["scale"]["all"]), SEED, work=0)
            )
        mean_field = (
            guide.reading.treatment.mean_field
            if isinstance(guide, AutoMixed) and guide.reading
            else None
        )
        return cls(program, scale, tuple(deltas), mean_field)


class _AfterFit(handlers.Messenger):
    """Lifts subsampling, and gives some sites other distributions."""

    def __init__(self, fn: Callable, replaced: dict[str, dist.Distribution]) -> None:
        super().__init__(fn)
        self.replaced = replaced

    def process_message(self, msg: Message) -> None:
        if msg["type"] == "plate":
            size = msg["args"][0]
            msg["args"], msg["value"] = (size, size), jnp.arange(size)
        elif msg["type"] == "sample":
            msg["fn"] = self.replaced.get(msg["name"], msg["fn"])


class TracedDraws(GuideDraws):
    """Those of any guide. The model takes them by value."""

    def __init__(self, call: Compiler, traced: Traced, guide: TracedGuide) -> None:
        super().__init__(traced)
        latents, self.held, self._call = traced.description.latents, {}, call
        self.joint = Joint(traced.density, Treatment.of(call, traced, guide.shapes))
        if inexact := self.joint.treatment.mean_field:
            raise NotImplementedError(
                f"The enumerated sites {[*inexact]} interact too much to be summed out exactly. "
                "Let the guide draw them."
            )
        guided = [name for name in latents if name in guide.shapes]
        varies = guide.program.varies()["value"]
        self.point_masses = tuple(n for n in self.tracked if n in guide.deltas and not varies[n])
        self.discrete = tuple(n for n in guided if latents[n].kind == "discrete")
        self.mean_field = guide.mean_field or ()
        self.approximated = self.discrete if guide.mean_field is None else self.mean_field

        # The guide may draw entries that the model masks, as with `obs_mask`.
        densities = guide.program.shapes["log_q"]
        padded = [n for n in guided if latents[n].is_masked and n not in guide.deltas]
        masked = {n: None for n in padded if densities[n].shape == latents[n].batch_shape}
        program = guide.program.only(lambda o: ({n: o["value"][n] for n in guided}, o["log_q"]))
        given = program, self.joint.only("free"), masked, np.float32(guide.scale), self.tracked
        self._one, self.identity = jax.tree_util.Partial(_weigh, *given), given
        self._width = max(program.width, self.joint.width)
        self.cost = cost_of(program.jaxpr, LANES) + self.joint.cost(LANES)

    def _run(
        self, rng_key: jax.Array, ids: np.ndarray
    ) -> Iterator[tuple[np.ndarray, np.ndarray, HostArrays, HostArrays]]:
        return each_draw(self._call, self._one, self._width, [(seeds(rng_key, 0, ids),)])

    def inputs(self, rng_key: jax.Array, ids: np.ndarray) -> Iterator[HostArrays]:
        return (values for *_, values in self._run(rng_key, ids))

    def weigh(self, rng_key: jax.Array, ids: np.ndarray) -> Iterator[tuple[np.ndarray, HostArrays]]:
        return ((total(p) - total(q), free) for p, q, free, _ in self._run(rng_key, ids))

    def unconstrained(self, inputs: HostArrays) -> HostArrays:
        one = jax.tree_util.Partial(_unconstrain, self.joint.density.only("free"))
        chunks = [*each_draw(self._call, one, self._width, [(inputs,)])]
        return jax.tree.map(lambda *parts: np.concatenate(parts), *chunks)


def _unconstrain(density: Density, values: Arrays) -> Arrays:
    return density(values)["free"]


def _weigh(
    guide: Staged,
    joint: Joint,
    masked: dict[str, None],
    scale: jax.Array,
    tracked: Arrays,
    seed: jax.Array,
) -> tuple[jax.Array, jax.Array, Arrays, Arrays]:
    values, log_q = guide(seed)
    found = joint.density.only("mask", "free")(values)
    terms = [jnp.where(found["mask"][n], q, 0) if n in masked else q for n, q in log_q.items()]
    free = {name: found["free"][name].ravel()[entries] for name, entries in tracked.items()}
    return block_sums(joint.terms(values, seed[::-1])), block_sums(terms) / scale, free, values
