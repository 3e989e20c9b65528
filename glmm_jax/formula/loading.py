"""`load`: a saved fit of either kind."""

import os
from collections.abc import Callable
from typing import Any

import jax

from glmm_jax.engine.data import GroupedData
from glmm_jax.engine.model import Model
from glmm_jax.engine.rules import Rule
from glmm_jax.families import Family
from glmm_jax.formula.evaluation import Functions
from glmm_jax.formula.saved_formula import restored_formula
from glmm_jax.inference import archive
from glmm_jax.inference.archive import LoadError
from glmm_jax.inference.result import Fit
from glmm_jax.inference.sampler import Sampler
from glmm_jax.inference.saved_model import restored_model
from glmm_jax.inference.saving import check_estimates


def load(
    path: str | os.PathLike[str],
    model: Model | None = None,
    *,
    family: Family | None = None,
    functions: Functions | None = None,
    params: Any = None,
    data: GroupedData | None = None,
    constraints: Any = None,
    log_prior: Callable[[Any], Any] | None = None,
    method: Rule | None = None,
    sampler: Sampler | None = None,
) -> Fit:
    """Read a fit that `Fit.save` wrote. Nothing in the file is run, so any code of yours is passed again.

    The likelihood is computed once and checked against the file. A `LoadError` names any argument that is missing.

    Args:
        model, log_prior, sampler: those of a hand-written fit.
        family, functions: those of a formula, if they are your own.
        params, data, constraints, method: only if they hold classes or functions of your own.
    """
    document = archive.read(path)
    try:
        with jax.enable_x64(True):
            fit: Fit
            if "formula" in document:
                if any(x is not None for x in (model, params, data, constraints, log_prior, sampler)):
                    raise LoadError("This file holds a formula, which takes only family, functions and method.")
                fit = restored_formula(document, family, functions, method)
            else:
                fit = Fit(*restored_model(document, model, params, data, constraints, log_prior, method))
                fit.sampler = sampler
            check_estimates(fit, document["result"])
    except LoadError:
        raise
    except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError) as error:
        raise LoadError(f"The fit in {str(path)!r} cannot be rebuilt. {type(error).__name__}: {error}") from error
    return fit
