"""Giving the default guide its transport map, and what the kernel's steps need of that map."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.infer import init_to_uniform
from scipy.special import expit

from numpyro_yoaso.core.compat import is_transforming
from numpyro_yoaso.core.keys import words_of
from numpyro_yoaso.core.layout import Packing, Params, namespace
from numpyro_yoaso.core.results import Rivals, Stage
from numpyro_yoaso.core.staging import Compiler
from numpyro_yoaso.density.density import Arrays, Density
from numpyro_yoaso.density.gradients import Flat, Gradients
from numpyro_yoaso.density.inputs import turn_of
from numpyro_yoaso.density.joint import Joint
from numpyro_yoaso.density.runs import Strategy
from numpyro_yoaso.guides.gaussian import Affine, Gaussian, unconstrained
from numpyro_yoaso.guides.reading import Reading
from numpyro_yoaso.guides.transported import Transported, record_params
from numpyro_yoaso.laplace.build import Builder, Built, NoMap
from numpyro_yoaso.laplace.journal import Journal
from numpyro_yoaso.laplace.starts import Starts, from_priors
from numpyro_yoaso.laplace.transport import Table, Transport

# Values in one array. A user who subsamples may be doing so to save memory.
_LARGEST_FOR_SUBSAMPLED = 2**26


class MapFrame(NamedTuple):
    """What turns the shifts, log stretches and skews of a map's noise into `params`.

    Attributes:
        others: The model's own parameters, the turns of its angles, and the record of the search.
        is_provisional: True if the time ran out before the map was made. A later fit makes it.
    """

    gaussian: Gaussian
    reference: Affine
    transport: Transport
    others: Params
    rivals: Rivals
    is_provisional: bool | None = None

    def params(self, x: Table) -> Params:
        xp = namespace(x)
        shift, log_stretch, skews = xp.split(x, 3)
        reference = Affine(*map(xp.asarray, self.reference))
        own = self.gaussian.params_of(reference.after(shift, xp.exp(log_stretch)))
        transported = Transported(self.reference, self.transport, skews)
        return own | transported.params(self.gaussian.prefix) | self.others

    @property
    def is_free(self) -> np.ndarray:
        """0 at the hyperparameters and group scales, and 1 at the other latents.

        They are matched to their marginal density already, and the ELBO would only bias them.
        """
        order, (k, g, _) = self.transport.order, self.transport.sizes
        order = order if is_transforming() else np.asarray(order)
        return (namespace(order).argsort(order) >= k + g).astype(self.reference.loc.dtype)


class Mapped(NamedTuple):
    """A map, with the latents' gradients at the parameters that go with it."""

    frame: MapFrame
    gradients: Gradients
    divergence: float
    summary: str
    stages: tuple[Stage, ...]


class Mapper:
    """Makes the map of a density whose small parameters are inputs. It starts compiling at once."""

    def __init__(self, call: Compiler, density: Density, reading: Reading) -> None:
        self.call, self.density, self.reading = call, density, reading
        shapes = dict(density.inputs)
        self.parameters = Packing.of({name: shapes[name].shape for name in density.parameters})
        self.packing = Packing(reading.gaussian.packing.items + self.parameters.items)
        self.turns = {
            n: np.zeros(shapes[turn_of(n)].shape, shapes[n].dtype) for n in reading.turn_names
        }
        self.gradients = self._gradients()
        self.place = from_priors(call, density, self.packing)
        if reading.description.subsampled and self.gradients.largest > _LARGEST_FOR_SUBSAMPLED:
            raise NoMap("all the rows at once need too much memory")

    def _gradients(self) -> Gradients:
        held = {turn_of(name): turn for name, turn in self.turns.items()}
        joint = Joint(self.density, self.reading.treatment)
        return Gradients(self.call, Flat(joint, held, self.packing))

    def _first(self, rng_key: jax.Array, init_loc_fn: Strategy, init_params: Params) -> np.ndarray:
        """The entries of the first start that the user chose."""
        gaussian, first = self.reading.gaussian, np.full(self.packing.size, np.nan)
        if init_loc_fn is not init_to_uniform:
            trace = self.reading.run.find_start(init_loc_fn, rng_key)
            values = unconstrained(trace, self.reading.description.of_kind("continuous"))
            first[: gaussian.packing.size] = gaussian.packing.join(jax.device_get(values))
        for name, entries in gaussian.locations.entries.items():
            first[entries] = init_params.get(name, first[entries])
        return first

    def __call__(
        self,
        rng_key: jax.Array,
        init_loc_fn: Strategy,
        init_params: Params,
        num_starts: int | None,
        announce: Callable[[str], None],
        deadline: float | None,
    ) -> Mapped:
        gaussian, first = self.reading.gaussian, self._first(rng_key, init_loc_fn, init_params)

        def build(gradients: Gradients) -> tuple[Built, Gradients, Journal]:
            journal = Journal(gradients := gradients.until(deadline), announce)
            given = self.density.description, self.packing, self.place, first, words_of(rng_key)
            builder = Builder(self.density, gradients, Starts(*given, gradients), journal)
            return builder(num_starts, gaussian.joint.size), gradients, journal

        built, gradients, journal = build(self.gradients)
        if self.turns:  # Again, with each circle's cut opposite its angle's mode.
            for name, turn in self.turns.items():
                entries = self.packing.entries[name]
                angle = 2 * np.pi * expit(built.mean[entries]) - np.pi
                self.turns[name], first[entries] = np.asarray(angle, turn.dtype), 0
            built, gradients, journal = build(self._gradients())

        others: Params = {key: self.turns[name] for name, key in self.reading.turn_names.items()}
        if self.parameters.size:
            free = self.parameters.split(built.parameters.astype(gradients.dtype))
            part = self.density.only("value", of=free)
            others |= self.call(_values, part, free, work=0)
        covariance = built.covariance + 1e-9 * np.diag(built.covariance.diagonal() + 1e-30)
        reference = Affine(built.mean, np.linalg.cholesky(covariance), built.sd[len(covariance) :])
        frame = MapFrame(
            gaussian,
            reference,
            built.transport,
            others | record_params(built.record, gaussian.prefix),
            Rivals(built.rivals),
        )
        frame = jax.device_put(jax.tree.map(_in_jax_precision, frame))
        frame = frame._replace(is_provisional=built.is_provisional or None)
        summary = [built.summary, *(group.summary for group in self.reading.treatment.groups)]
        held = gradients.holding(built.parameters)
        return Mapped(frame, held, built.divergence, "; ".join(summary), journal.stages)


def _values(density: Density, inputs: Arrays) -> Arrays:
    return density(inputs)["value"]


def _in_jax_precision(array: np.ndarray) -> np.ndarray:
    return np.asarray(
        array, np.int32 if array.dtype.kind == "i" else jnp.result_type(float), order="C"
    )
