"""Accurate, fast marginal likelihoods of mixed models on JAX."""

from glmm_jax.engine.bijections import Bijection, covariance_matrix, positive, unit_interval
from glmm_jax.engine.data import GroupedData
from glmm_jax.engine.grouping import group
from glmm_jax.engine.log_weights import effective_sample_size, log_mean_exp, normalize_log_weights
from glmm_jax.engine.marginal import Integral, integrate, log_integral, log_marginal
from glmm_jax.engine.model import Model
from glmm_jax.engine.posterior import Posterior, posterior
from glmm_jax.engine.proposals import Gaussian, Mixture, Proposal, StudentT
from glmm_jax.engine.rules import Importance, Laplace, Quadrature
from glmm_jax.engine.status import IntegrationWarning, Status
from glmm_jax.fitting.auto import Auto
from glmm_jax.inference.fit import Fit, FitWarning, fit

__all__ = [
    "Auto",
    "Bijection",
    "Fit",
    "FitWarning",
    "Gaussian",
    "GroupedData",
    "Importance",
    "Integral",
    "IntegrationWarning",
    "Laplace",
    "Mixture",
    "Model",
    "Posterior",
    "Proposal",
    "Quadrature",
    "Status",
    "StudentT",
    "covariance_matrix",
    "effective_sample_size",
    "fit",
    "group",
    "integrate",
    "log_integral",
    "log_marginal",
    "log_mean_exp",
    "normalize_log_weights",
    "positive",
    "posterior",
    "unit_interval",
]
