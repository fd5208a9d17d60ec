"""The papers' step, the losses, self-tuning and stopping, for any guide and optimizer."""

from numpyro_yoaso.svi.qmc_elbo import QMC_ELBO
from numpyro_yoaso.svi.score_elbo import Score_ELBO

__all__ = ["QMC_ELBO", "Score_ELBO"]
