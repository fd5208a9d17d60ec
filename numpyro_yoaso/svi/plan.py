"""Every choice that follows from a model's size, in one place."""

import dataclasses
import textwrap

import numpy as np

from numpyro_yoaso.laplace.build import NUM_STARTS
from numpyro_yoaso.svi.geometry import Geometry
from numpyro_yoaso.svi.preconditioner import DENSE_LIMIT, Preconditioner
from numpyro_yoaso.svi.sweep import Plate, Sweep

# Past this many parameters a few draws pin down little, and steps cost more than compiling.
MANY_PARAMETERS = 20_000
# Up to this many values in a model's sites, extra starts and passes over all its rows are cheap.
FEW_VALUES = 300_000
# Up to this many, a few passes over all the rows beat minibatches, and fit in memory.
MOST_VALUES_AT_ONCE = 2**25


@dataclasses.dataclass(frozen=True)
class Problem:
    """What a plan is made from.

    Attributes:
        guide: The guide, in words.
        geometry: That of its parameters.
        num_values: The size of the model's sample sites, on one minibatch.
        values_per_draw: That of all the runs of the model and the guide in one draw.
        num_data: The size of its arguments.
        plates: The subsampled plates, if all of them draw their own rows.
        takes_all_rows: Whether the model also runs without subsampling.
        is_smooth: Whether the gradient on a fixed draw is that of the loss on that draw.
        is_mixture: Whether the model is likely to have local optima.
    """

    guide: str
    geometry: Geometry
    num_values: int
    values_per_draw: int
    num_data: int
    plates: tuple[Plate, ...]
    takes_all_rows: bool
    is_smooth: bool
    is_mixture: bool


@dataclasses.dataclass(frozen=True, repr=False)
class Plan:
    """How a kernel goes about one model. Print it.

    Attributes:
        guide: The guide's form, and any cheaper one that had to stand in.
        num_parameters: How many parameters the steps move.
        warm_up: `"nested Laplace"`, `"L-BFGS"`, `"shrink"`, or None.
        num_starts: The default of `fit`, like the next two.
        max_steps: When to give up.
        tolerance: In nats.
        decay_steps: The steps without progress after which a self-tuned rate starts to fall.
        leniency: What the paired rule divides a self-tuned step's rise by.
        sweep: How the stopping test covers subsampled rows.
    """

    guide: str
    num_parameters: int
    warm_up: str | None
    num_starts: int
    max_steps: int
    tolerance: float
    decay_steps: int = 100
    leniency: float = 1.0
    sweep: Sweep = dataclasses.field(default_factory=Sweep)

    @classmethod
    def of(cls, problem: Problem) -> Plan:
        geometry = problem.geometry
        is_large = geometry.layout.size > MANY_PARAMETERS
        # A few fixed draws would overfit a network.
        is_pinned = not is_large and geometry.num_weights <= DENSE_LIMIT
        warm_up: str | None
        if is_pinned and problem.is_smooth and geometry.layout.size:
            warm_up = "L-BFGS"
        else:
            warm_up = "shrink" if is_large and geometry.locations else None
        if is_pinned and problem.is_mixture and problem.num_values <= FEW_VALUES:
            num_starts = int(np.clip(2 * FEW_VALUES / problem.values_per_draw, 4, 16))
        else:
            num_starts = 1 if is_large or Preconditioner(geometry).has_diagonal_part else 4
        whole = Sweep(problem.plates, is_whole=True)
        work = max(whole.batches_in_a_draw * problem.num_values, problem.num_data / 10)
        is_whole = bool(whole.plates) and problem.takes_all_rows and work <= FEW_VALUES
        # Unless each step reaches only a minibatch of the parameters, a large model's are costly.
        is_costly = is_large and not geometry.local
        correlations = geometry.layout.size - geometry.num_marginal_parameters
        return cls(
            guide=problem.guide,
            num_parameters=geometry.layout.size,
            warm_up=warm_up,
            num_starts=num_starts,
            max_steps=10_000 if is_costly else 100_000,
            tolerance=max(
                tolerance_for(geometry.num_marginal_parameters),
                min((correlations - 1000) / 4000, 1),
            ),
            # A large network still travels long after its gradients have stopped agreeing.
            decay_steps=int(
                np.clip(is_costly * (geometry.layout.size - MANY_PARAMETERS) / 80, 100, 1000)
            ),
            # Each parameter adds its noise to a step's rise, and the average removes it.
            leniency=10.0 if is_large else 1.0,
            sweep=Sweep(problem.plates, is_whole and is_pinned),
        )

    @classmethod
    def on_a_map(cls, guide: str, num_latents: int, divergence: float = 0.0) -> Plan:
        """Steps then average a batch of draws, and start near their end, so few are needed."""
        # A guide that is far from the posterior at its best gains nothing from the last few nats.
        tolerance = max(tolerance_for(2 * num_latents), divergence / 20)
        return cls(guide, 3 * num_latents, "nested Laplace", NUM_STARTS, 5000, tolerance)

    def __repr__(self) -> str:
        rows = {
            "Guide": self.guide,
            "Parameters": f"{self.num_parameters:,}",
            "Warm-up": self.warm_up or "none",
            "Starts": f"{self.num_starts}"
            + ", or as many as they cost and find call for" * (self.warm_up == "nested Laplace"),
            "Stops": f"within {self.tolerance:.2g} nats, or after {self.max_steps:,} steps",
        }
        if self.sweep.plates:
            rows["Rows"] = "tested " + ("all at once" if self.sweep.is_whole else "in sweeps")
        return "\n".join(
            textwrap.fill(str(text), 96, initial_indent=f"{label:<12}", subsequent_indent=" " * 12)
            for label, text in rows.items()
        )


def tolerance_for(num_parameters: int) -> float:
    """0.1 nat, or 0.001 for each location and scale."""
    return max(0.1, 0.001 * num_parameters)
