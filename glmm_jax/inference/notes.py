"""What a user must know about a fit, in plain words."""

from glmm_jax.engine.data import GroupedData
from glmm_jax.engine.status import name_subjects
from glmm_jax.fitting.records import MAX_DENSE, Estimate


class FitWarning(UserWarning):
    """A fit's numbers need care. The same text is in `Fit.notes` and in the summary."""


def listing(names: list[str], shown: int = 8) -> str:
    return ", ".join(names[:shown]) + (f" and {len(names) - shown} more" if len(names) > shown else "")


def on_parameters(boundary: list[str], unidentified: list[str]) -> list[str]:
    notes = []
    if boundary:
        notes.append(
            f"On a boundary: {listing(boundary)}. The likelihood is highest at an end of the range, such as a variance "
            "of zero, a singular covariance or an infinite coefficient. The value shown is a point on the way and has "
            "no standard error."
        )
    if unidentified:
        notes.append(
            f"Not identified by these data: {listing(unidentified)}. Other values fit about as well, so there is no "
            "standard error. Fix or remove a redundant parameter."
        )
    return notes


def on_estimate(estimate: Estimate, data: GroupedData) -> list[str]:
    notes = []
    if not estimate.converged:
        notes.append(
            f"The fit did not converge (Newton decrement {estimate.decrement:.2g}), so its estimates and standard "
            "errors are unreliable. Go on with resume= or try another start, and check that the likelihood is smooth."
        )
    if estimate.stopped_short:
        notes.append(
            f"Auto stopped at {estimate.rule}, the most that its work budget and its largest rule allow, before it "
            "could confirm its tolerance. Raise gj.Auto(budget=...) or choose a rule yourself; and try another start, "
            "for implausible parameters make hard integrals."
        )
    if estimate.failed_check:
        notes.append(f"The fit's accuracy is unknown: the likelihood cannot be computed by {estimate.failed_check}")
    if estimate.multimodal.any():
        notes.append(
            f"The effects of {name_subjects(data.subject_labels[estimate.multimodal])} have more than one mode. "
            "A rule centred on one may miss the others"
            + ("." if data.factors else ": check with gj.Importance(proposal=gj.Mixture(...)).")
        )
    if estimate.covariance is None:
        notes.append(
            f"Standard errors were not computed: {len(estimate.theta):,} parameters are more than the {MAX_DENSE:,} "
            "that a dense curvature holds, so the fit is judged by L-BFGS."
        )
    return notes
