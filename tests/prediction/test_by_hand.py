"""A hand-written linear model gives the closed forms, in the order in which its rows were passed."""

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import glmm_jax as gj
from tests.many.shared import compilations
from tests.prediction import fits

FRAME = fits.shuffled_sleep()


def line(fit):
    return np.polyval(fit.params["beta"][::-1], FRAME.Days)


def shrinkage(fit, n):
    return n / (n + (fit.params["sigma"] / fit.params["sd"]) ** 2)


def test_conditional_predictions_and_effects():
    fit = fits.by_hand()
    effects = shrinkage(fit, 10) * (FRAME.Reaction - line(fit)).groupby(FRAME.Subject).mean()
    np.testing.assert_allclose(fit.random_effects["subject"]["b"][effects.index], effects)
    np.testing.assert_allclose(fit.random_effects_sd["subject"], fit.params["sd"] * (1 - shrinkage(fit, 10)) ** 0.5)
    table = fit.predict(mean=fits.sleep_mean, interval="confidence")
    np.testing.assert_allclose(table["estimate"], line(fit) + effects[FRAME.Subject])
    # predict(glmmTMB(Reaction ~ Days + (1 | Subject), sleepstudy), se.fit = TRUE)$se.fit[c(1, 10)]
    np.testing.assert_allclose(table["se"][[0, 9]], 10.16824, rtol=0.03)


def test_a_second_prediction_compiles_nothing():
    fit, new = fits.by_hand(), gj.group({"x": [2.0, 0.0]}, [7, 7])
    first = fit.predict(new, "zero", mean=lambda *arguments: fits.sleep_mean(*arguments))
    with compilations() as compiled:
        found = fit.predict(gj.group({"x": [0.0, 2.0]}, [8, 8]), "zero", mean=fits.sleep_mean)
    assert compiled == []
    np.testing.assert_array_equal(found, first[::-1])


def test_rows_keep_their_labels(tmp_path):
    fit = fits.by_hand()
    fit.save(tmp_path / "fit")
    loaded = gj.load(tmp_path / "fit", fit.model, sampler=fit.sampler)
    for table in (fit.simulate(1, 0), fit.residuals("response"), loaded.predict(mean=fits.sleep_mean)):
        assert table.index.equals(FRAME.index)
    new = FRAME.set_index(["Subject", "Days"], drop=False)
    found = fit.predict(gj.group({"x": new.Days}, new.Subject), mean=fits.sleep_mean)
    assert found.index.equals(new.index)


def test_a_new_subject():
    fit, new = fits.by_hand(), gj.group({"x": [2.0, 0.0], "y": [400.0, 300.0]}, [7, 7])
    means = np.polyval(fit.params["beta"][::-1], [2, 0])
    found = fit.predict(new, mean=fits.sleep_mean, given=new)
    np.testing.assert_allclose(found, means + shrinkage(fit, 2) * (350 - means.mean()))
    with pytest.raises(ValueError, match="no observations of subject 7"):
        fit.predict(new, mean=fits.sleep_mean)
    table = fit.predict(new, "zero", mean=fits.sleep_mean, interval="confidence")
    assert table.loc[1, ["estimate", "se"]].tolist() == pytest.approx([means[1], fit.standard_errors["beta"][0]])


def test_marginal_predictions_integrate_a_nonlinear_mean():
    fit = fits.by_hand()
    found = fit.predict(effects="marginal", mean=lambda params, b, row: jnp.exp(b * row["x"] / 200))
    np.testing.assert_allclose(found, np.exp((fit.params["sd"] * FRAME.Days / 200) ** 2 / 2), rtol=1e-8)


def test_residuals_by_simulation():
    fit = fits.by_hand()
    scores = (FRAME.Reaction.to_numpy() - fit.predict(mean=fits.sleep_mean)) / fit.params["sigma"]
    np.testing.assert_allclose(fit.residuals("quantile", effects="conditional"), stats.norm.cdf(scores), atol=0.06)
    np.testing.assert_allclose(fit.residuals("pearson"), scores, atol=0.12, rtol=0.08)
    assert fit.check_dispersion(100)["ratio"] == pytest.approx(1, abs=0.05)


def test_the_effects_part_of_an_error_is_exact_for_a_nonlinear_mean():
    """With b ~ N(m, v), the mean square of (b - m)² about its value at the mode is 3 v². It has no slope in θ there."""
    fit = fits.by_hand()
    subject = FRAME.Subject.iloc[0]
    mode, sd = (table["subject"]["b"][subject] for table in (fit.random_effects, fit.random_effects_sd))
    new = gj.group({"x": [mode]}, [subject])
    table = fit.predict(new, mean=lambda params, b, row: (b - row["x"]) ** 2, interval="confidence")
    assert table["se"].item() == pytest.approx(3**0.5 * sd**2, rel=1e-6)
