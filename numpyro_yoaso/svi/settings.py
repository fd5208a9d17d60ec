"""A kernel's options."""

import dataclasses
import difflib
from collections.abc import Callable
from typing import Any

import jax
from jax.typing import ArrayLike

from numpyro_yoaso.core import options
from numpyro_yoaso.core.keys import SEQUENCES
from numpyro_yoaso.core.layout import Kwargs
from numpyro_yoaso.svi import acceptance, shrinkage


@dataclasses.dataclass(frozen=True)
class Settings:
    """The options as `YOASOVI` documents them. `given` names those that the user passed."""

    given: tuple[str, ...] = ()
    draws: str = "iid"
    acceptance: str | None = None
    form: str = "linear"
    tempering: float | Callable[[jax.Array], ArrayLike] | None = None
    patience: int = 100
    shrinkage: str | None = None
    average: bool = True
    warm_up: bool = True
    curvature: bool = True

    @classmethod
    def take_from(cls, keywords: Kwargs, **preset: Any) -> Settings:
        """Remove the options from `keywords`, which leaves the model's static arguments."""
        given = {name: keywords.pop(name) for name in _OPTIONS if name in keywords}
        return cls(tuple(given), **(preset | given))

    def check(
        self,
        model: Callable,
        static_kwargs: Kwargs,
        owner: str,
        has_optimizer: bool,
    ) -> None:
        options.check_no_collision(model, self.given, owner)
        options.check_choice("draws", self.draws, ("iid", *SEQUENCES))
        options.check_choice("acceptance", self.acceptance, acceptance.RULES)
        options.check_choice("form", self.form, acceptance.FORMS)
        options.check_choice("shrinkage", self.shrinkage, shrinkage.FORMS)
        options.check_count("patience", self.patience)
        options.check_flags(average=self.average, warm_up=self.warm_up, curvature=self.curvature)
        if not (self.tempering is None or callable(self.tempering)):
            options.check_positive("tempering", self.tempering)
        for name, applies, need in (
            ("form", self.acceptance, "an acceptance rule"),
            ("tempering", self.acceptance, "an acceptance rule"),
            ("patience", self.acceptance == "published", 'acceptance="published"'),
            ("warm_up", not (has_optimizer and self.warm_up), "a kernel without optim"),
            ("curvature", not (has_optimizer and self.curvature), "a kernel without optim"),
        ):
            if name in self.given and not applies:
                raise ValueError(f"{name} has an effect only with {need}.")
        parameters = options.signature_of(model).parameters
        if not any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
            for name in static_kwargs.keys() - parameters.keys():
                close = difflib.get_close_matches(name, [*_OPTIONS, *parameters], 1)
                hint = f" Did you mean {close[0]!r}?" if close else ""
                raise TypeError(
                    f"{name!r} is neither an option of {owner} nor a parameter of the model.{hint}"
                )


_OPTIONS = [field.name for field in dataclasses.fields(Settings)[1:]]
