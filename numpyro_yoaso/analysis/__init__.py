"""After the fit: export to ArviZ, a verdict, and plots."""

from numpyro_yoaso.analysis.comparison import SiteReport
from numpyro_yoaso.analysis.diagnosis import diagnose
from numpyro_yoaso.analysis.export import to_arviz
from numpyro_yoaso.analysis.plots import plot_fit, plot_sites
from numpyro_yoaso.analysis.prediction import predict
from numpyro_yoaso.analysis.report import Diagnosis

__all__ = ["Diagnosis", "SiteReport", "diagnose", "plot_fit", "plot_sites", "predict", "to_arviz"]
