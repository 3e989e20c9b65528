"""Accurate, fast marginal likelihoods of mixed models on JAX."""

from glmm_jax import families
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
from glmm_jax.fitting.resuming import Interrupted
from glmm_jax.formula.errors import DataError, FormulaError
from glmm_jax.inference.archive import LoadError
from glmm_jax.inference.comparison import compare
from glmm_jax.inference.fit import fit
from glmm_jax.inference.notes import FitWarning
from glmm_jax.inference.result import Fit
from glmm_jax.inference.sampler import Sampler
lazy from glmm_jax.formula.glmm import glmm
lazy from glmm_jax.formula.loading import load
lazy from glmm_jax.formula.many import FormulaFits, glmm_many
lazy from glmm_jax.formula.result import FormulaFit
lazy from glmm_jax.inference.bootstrap import Bootstrap
lazy from glmm_jax.inference.many import ManyFits, fit_many

__all__ = [
    "Auto",
    "Bijection",
    "Bootstrap",
    "DataError",
    "Fit",
    "FitWarning",
    "FormulaError",
    "FormulaFit",
    "FormulaFits",
    "Gaussian",
    "GroupedData",
    "Importance",
    "Integral",
    "IntegrationWarning",
    "Interrupted",
    "Laplace",
    "LoadError",
    "ManyFits",
    "Mixture",
    "Model",
    "Posterior",
    "Proposal",
    "Quadrature",
    "Sampler",
    "Status",
    "StudentT",
    "compare",
    "covariance_matrix",
    "effective_sample_size",
    "families",
    "fit",
    "fit_many",
    "glmm",
    "glmm_many",
    "group",
    "integrate",
    "load",
    "log_integral",
    "log_marginal",
    "log_mean_exp",
    "normalize_log_weights",
    "positive",
    "posterior",
    "unit_interval",
]


def __dir__() -> list[str]:
    return __all__
