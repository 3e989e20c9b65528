"""A separated model with all its coefficients, which then run far out in place of standing at their limits."""

from dataclasses import replace

import numpy as np

from glmm_jax.fitting.estimation import estimate
from glmm_jax.fitting.records import Settings
from glmm_jax.formula.design import Design
from glmm_jax.formula.model import build_data, build_model, start_params
from glmm_jax.formula.outcome import Outcome
from glmm_jax.formula.result import FormulaFit
from glmm_jax.formula.start import start_submodels
from glmm_jax.formula.submodels import Submodel, row_weights
from glmm_jax.formula.whitening import canonical_order, whiten


def unreduced_fit(design: Design, outcome: Outcome, submodels: dict[str, Submodel], settings: Settings) -> FormulaFit:
    def whole(role: str, submodel: Submodel) -> Submodel:
        if submodel.separation is None:
            return submodel
        basis = whiten(design.predictors[role].fixed.matrix, canonical_order(submodel.names), row_weights(design))
        if role == "mean" and outcome.family.absorbs_intercept:
            basis = replace(basis, transform=basis.transform[:, 1:], constant=False)
        return replace(submodel, basis=basis, separation=None, origin=np.zeros(basis.size))

    submodels, shape = start_submodels(design, outcome, {role: whole(role, s) for role, s in submodels.items()})
    model, data = build_model(outcome.family, submodels), build_data(design, outcome, submodels)
    found = estimate(model, start_params(submodels, shape), data, settings.method, progress=False)
    return FormulaFit(model, data, found, design, outcome, submodels, False, False)
