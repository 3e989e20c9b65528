"""The summary of a fitted formula, and its notes."""

import math

import numpy as np

from glmm_jax.engine.rules import Laplace
from glmm_jax.engine.status import Status
from glmm_jax.formula.design import Design
from glmm_jax.formula.outcome import Outcome
from glmm_jax.formula.quantities import Quantity, State
from glmm_jax.inference import notes
from glmm_jax.inference.intervals import normal_quantile
from glmm_jax.inference.summary import Summary, Table, describe_method, number
lazy from glmm_jax.formula.result import FormulaFit


def _names(entries: list[Quantity]) -> list[str]:
    prefixes = {"coef": "", "family": "", "sd": "the SD of ", "correlation": "the correlation of "}
    return [prefixes.get(entry.section, f"{entry.section}: ") + entry.name for entry in entries]


def _no_inflation(fit: FormulaFit) -> list[Quantity]:
    """A constant probability of extra zeros that is estimated at zero."""
    entries = [entry for entry in fit.quantities.entries if entry.section == "zero_inflation"]
    vanished = [entry.name for entry in entries if entry.state is not State.REGULAR and entry.value < -10]
    return entries if len(entries) == 1 and vanished == ["Intercept"] else []


def answers(fit: FormulaFit) -> list[str]:
    """Boundaries that are proper estimates, and so deserve no warning."""
    found = []
    for component in fit.quantities.components:
        if component.singular:
            zero = [name for name, sd in zip(component.sd_names, component.sd, strict=False) if sd == 0]
            cause = f"the standard deviation of {notes.listing(zero)} is estimated at zero"
            if not zero:
                cause = f"the correlations of {notes.listing(component.sd_names)} are at the end of their range"
            found.append(
                f"Singular fit: for {component.effects.term.group}, {cause}. This is the maximum of the likelihood, "
                "and a simpler random term fits as well. Other standard errors hold it there."
            )
    for entry in fit.quantities.having(State.LIMIT):
        assert fit.family.limit is not None
        simpler = fit.family.limit.family.replace("poisson", "Poisson").replace("gaussian", "Gaussian")
        found.append(
            f"The fit is at the {simpler} limit ({entry.name} = {entry.value:g}): the data vary no more than that "
            "family allows, and it gives the same fit."
        )
    if (at_edge := fit.estimate.status == Status.DOMAIN_EDGE).any():
        found.append(
            f"Under the {fit.family.link.name} link, large effects give {at_edge.sum():,} of the groups a mean outside "
            "the family's range. Such effects count as impossible."
        )
    if _no_inflation(fit):
        found.append("The probability of an extra zero is estimated at zero: the model fits as well without it.")
    return found


def problems(fit: FormulaFit) -> list[str]:
    def names(state: State) -> list[str]:
        explained = [entry.label for entry in _no_inflation(fit)]
        return _names([entry for entry in fit.quantities.having(state) if entry.label not in explained])

    found = []
    if separated := names(State.SEPARATED):
        found.append(
            f"Separation: there is no finite estimate of {notes.listing(separated)}. In the rows concerned the "
            "predictors foretell the response without error, so the likelihood keeps rising as the estimate grows. "
            "The other estimates are those at that limit. Merge levels or remove the term to avoid it."
        )
    elif fit.quantities.components and groups_at_ends(fit.design, fit.outcome):
        found.append(
            "In every group the response stays at one end of its range, so nothing in the data bounds the variance "
            "between groups. Its estimate, and the size of the coefficients, cannot be trusted."
        )
    found += notes.on_parameters(names(State.BOUNDARY), names(State.UNIDENTIFIED))
    return found + notes.on_estimate(fit.estimate, fit.data) + _likely_causes(fit)


def _likely_causes(fit: FormulaFit) -> list[str]:
    if fit.converged or not fit.quantities.components:
        return []
    if np.isfinite(fit.family.domain).any():
        return [
            f"Under the {fit.family.link.name} link, a group's most likely effect can take a mean to the end of the "
            "family's range, where no rule applies. The family's default link has no such end."
        ]
    if fit.model.concave or not isinstance(fit.estimate.settings.method, Laplace):
        return []
    return [
        "In this model, Laplace's approximation can rise without bound where a group's likelihood is flat in its "
        "effects. The default method, gj.Auto(), does not rely on it."
    ]


def groups_at_ends(design: Design, outcome: Outcome) -> bool:
    """Judged on the factor with the fewest levels: one binary observation is always at an end."""
    factor = min(design.groups.values(), key=lambda factor: len(factor.levels))
    for rows in slice(1000), slice(None):
        ends = outcome.family.ends(outcome.y[rows], None if outcome.trials is None else outcome.trials[rows])
        off_lower, off_upper = (np.bincount(factor.codes[rows], ~end) for end in ends)
        if off_lower @ off_upper:
            return False
    return True


def summarise(fit: FormulaFit) -> Summary:
    tables = [_random_table(fit)] if fit.quantities.components else []
    zeros = "Hurdle" if fit.family.name.startswith("hurdle") else "Zero inflation"
    for section, title in {
        "coef": "Fixed effects",
        "zero_inflation": f"{zeros} (logit)",
        "dispersion": f"Dispersion (log {fit.family.dispersion})",
    }.items():
        if section in fit.params:
            tables.append(_coefficient_table(title, fit.params[section], fit.standard_errors[section]))
    if "family" in fit.params:
        errors = fit.standard_errors["family"]
        rows = [[name, number(value), number(errors[name])] for name, value in fit.params["family"].items()]
        tables.append(
            Table([["Thresholds" if fit.family.absorbs_intercept else "Family", "Estimate", "Std. error"], *rows])
        )
    return Summary(_heading(fit), tables, fit.notes)


def _heading(fit: FormulaFit) -> list[str]:
    design, levels = fit.design, fit.outcome.levels
    kind = "Mixed model" if design.groups else "Model without random effects"
    lines = [f"{kind} fitted by {'REML' if fit.reml else 'maximum likelihood'}", f"Formula: {fit.formula}"]
    lines += [f"{role.replace('_', ' ').capitalize()}: {p.formula}" for role, p in design.predictors.items()][1:]
    success = f"; success is {str(levels[1])!r}" if levels is not None and fit.family.takes_trials else ""
    lines.append(f"Family: {fit.family.name}, {fit.family.link.name} link{success}")
    facts = [f"{len(design.index):,} rows"]
    facts += [f"{len(factor.levels):,} groups of {name}" for name, factor in design.groups.items()]
    facts += [f"{fit.n_dropped:,} dropped"] if fit.n_dropped else []
    facts += [f"weighted by {' and '.join(design.weights)}"] if design.weights else []
    return [
        *lines,
        f"Data: {', '.join(facts)}",
        f"Method: {'exact likelihood' if fit.exact else describe_method(fit.estimate, fit.data)}",
        f"{'Restricted log' if fit.reml else 'Log'} likelihood: {fit.log_likelihood:.4f}, AIC {fit.aic:.2f}, "
        f"BIC {fit.bic:.2f} ({'converged' if fit.converged else 'NOT converged'})",
    ]


def _random_table(fit: FormulaFit) -> Table:
    rows = [["Random effects", "Variance", "Std. dev.", "Correlation"]]
    for component in fit.quantities.components:
        structure = component.effects.structure.name
        for k, (name, sd) in enumerate(zip(component.sd_names, component.sd, strict=False)):
            pairs = [pair for pair in component.pairs if (pair[1] == k if structure == "us" else k == 0)]
            cells = [f"{r:.3f}" if np.isfinite(r := component.correlation[pair]) else "-" for pair in pairs]
            cells += ["(cs)"] if cells and structure == "cs" else []
            rows.append([f"{name} | {component.effects.term.group}", number(sd**2), number(sd), *cells])
    width = max(map(len, rows[1:]))
    return Table([(row + [""] * width)[:width] for row in rows])


def _coefficient_table(title: str, values: dict[str, float], errors: dict[str, float]) -> Table:
    rows = [[title, "Estimate", "Std. error", "2.5%", "97.5%", "z", "p"]]
    for name, value in values.items():
        error = errors[name]
        reach = normal_quantile(0.95) * error
        cells = [number(x) for x in (value, error, value - reach, value + reach)]
        test = ["", ""]
        if error > 0:
            p = math.erfc(abs(value / error) / math.sqrt(2))
            test = [f"{value / error:.2f}", "<1e-16" if p < 1e-16 else f"{p:.2g}"]
        rows.append([name, *cells, *test])
    return Table(rows)
