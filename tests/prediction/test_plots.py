"""Each plot draws the fit's numbers on the axes that it returns."""

import io

import matplotlib
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest

from glmm_jax.inference import plots
from tests.prediction import fits

matplotlib.use("Agg")


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def test_residuals():
    fit = fits.cbpp()
    left, right = fit.plot_residuals()
    np.testing.assert_allclose(left.lines[-1].get_ydata(), np.sort(fit.residuals("normal")))
    np.testing.assert_allclose(np.sort(right.lines[0].get_ydata()), np.sort(fit.residuals()))
    assert [label.get_text() for label in fit.plot_residuals("period")[1].get_xticklabels()] == ["p1", "p2", "p3", "p4"]
    with pytest.raises(ValueError, match="each of the 56 rows"):
        fit.plot_residuals([1, 2])


def test_caterpillar():
    fit, (_, given) = fits.sleep(), plt.subplots(1, 2)
    axes = fit.plot_random_effects(ax=given)
    assert list(axes) == list(given) and axes[0].get_yticklabels()[0].get_text() == "309"
    (lower, _), (upper, _) = axes[1].collections[0].get_segments()[0]
    assert [(lower + upper) / 2, (upper - lower) / 2] == pytest.approx([-8.64407, 1.959964 * 2.27107], rel=1e-4)
    with pytest.raises(ValueError, match="has 2 panels"):
        fit.plot_random_effects(ax=given[0])


def test_curves():
    fit = fits.sleep()
    days, means = fit.plot_curve("Days").lines[0].get_data()
    np.testing.assert_allclose(means, np.polyval(fit.coef[::-1], days))
    ax = fits.salamanders().plot_curve("spp", by="mined")
    np.testing.assert_allclose(
        ax.lines[1].get_ydata(), fits.salamanders().marginal_means(["mined", "spp"]).estimate["yes"]
    )
    assert len(fits.wine().plot_curve("temp", scale="probability").lines) == 5


def test_a_curve_runs_through_chosen_values_in_order():
    fit = fits.sleep()
    x, y = fit.plot_curve("Days", at={"Days": [9, 0, 4]}).lines[0].get_data()
    assert list(x) == [0, 4, 9] and y == pytest.approx(fit.coef["Intercept"] + fit.coef["Days"] * np.array(x))
    with pytest.raises(TypeError, match="one column"):
        fit.plot_curve(["Days"])


def test_profile_crosses_the_line_at_its_limits():
    (ax,) = fits.cbpp().plot_profile("sd")
    x, y = ax.lines[1].get_data()
    inside = x[y <= ax.lines[0].get_ydata()[0]]
    assert inside[[0, -1]] == pytest.approx([0.3460, 1.0999], abs=0.01)  # lme4's confint(m, "theta_")
    with pytest.raises(ValueError, match=r"level must be .* not 95\."):
        fits.cbpp().plot_profile("sd", level=95)
    with pytest.raises(ValueError, match="nothing to plot"):
        fits.cbpp().plot_profile([])
    with pytest.raises(ValueError, match=r"fit\.profile returns"):
        fits.cbpp().plot_profile(fits.cbpp().confint())


def test_a_gaussian_integrand_is_its_laplace_approximation():
    left, right = fits.sleep().plot_integrand(308, effect=1, df=np.inf, draws=50)
    np.testing.assert_allclose(left.lines[0].get_ydata(), left.lines[1].get_ydata(), atol=1e-7)
    np.testing.assert_allclose(right.lines[1].get_ydata(), 1, rtol=1e-6)
    with pytest.raises(ValueError, match="no subject 1"):
        fits.sleep().plot_integrand(1)


def test_labels_stay_text():
    labels = ["$\\frac$", "_hidden"]
    index = pd.MultiIndex.from_product([labels, labels], names=["$a^$", "$b^$"])
    ax = plots.curves(pd.DataFrame(1.0, index, ["estimate", "lower", "upper"]), False, "$y^$", None)
    ax.figure.savefig(io.BytesIO())  # mathematics that does not parse would fail here
    assert [entry.get_text().strip() for entry in ax.get_legend().get_texts()] == ["\\$\\frac\\$", "_hidden"]
