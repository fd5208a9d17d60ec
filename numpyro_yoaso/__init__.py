"""Variational inference for NumPyro with no learning rate and an honest verdict."""

from numpyro_yoaso.analysis import (
    Diagnosis,
    SiteReport,
    diagnose,
    plot_fit,
    plot_sites,
    predict,
    to_arviz,
)
from numpyro_yoaso.core.errors import ConvergenceWarning, FitError, Interrupted
from numpyro_yoaso.core.results import Result, Trace
from numpyro_yoaso.distributions import (
    OneHotCategorical,
    RelaxedBernoulliStraightThrough,
    RelaxedOneHotCategorical,
    RelaxedOneHotCategoricalStraightThrough,
    scheduled,
)
from numpyro_yoaso.guides import AutoMixed
from numpyro_yoaso.kernels import QMCSVI, YOASOVI, JamesSteinSVI
from numpyro_yoaso.registration import register
from numpyro_yoaso.svi.qmc_elbo import QMC_ELBO
from numpyro_yoaso.svi.score_elbo import Score_ELBO

__all__ = [
    "QMCSVI",
    "QMC_ELBO",
    "YOASOVI",
    "AutoMixed",
    "ConvergenceWarning",
    "Diagnosis",
    "FitError",
    "Interrupted",
    "JamesSteinSVI",
    "OneHotCategorical",
    "RelaxedBernoulliStraightThrough",
    "RelaxedOneHotCategorical",
    "RelaxedOneHotCategoricalStraightThrough",
    "Result",
    "Score_ELBO",
    "SiteReport",
    "Trace",
    "diagnose",
    "plot_fit",
    "plot_sites",
    "predict",
    "register",
    "scheduled",
    "to_arviz",
]
