"""Joint tests and Satterthwaite's degrees of freedom, against lmerTest 3.2, glmmTMB 1.1.14 and closed forms."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import glmm_jax as gj
from tests.formula.frames import example
from tests.inference import fits

# m <- lmer(Reaction ~ Days * arm + phase + (Days | Subject), uneven, REML = reml)
# coef(summary(m)); anova(m, type = 2)["phase", ]; contest(m, diag(6)[2:3, ])
LMERTEST = {
    True: {
        "se": [12.625188, 3.430671, 15.164505, 5.496641, 5.439645, 4.266978],
        "df": [17.274140, 14.134314, 16.064340, 89.853136, 87.771003, 14.888255],
        "phase": [1.072973, 2, 87.304149, 0.346456],
        "joint": [4.783320, 2, 15.441281, 0.0241737],
    },
    False: {
        "se": [11.894859, 3.215434, 14.259692, 5.418231, 5.366381, 4.004612],
        "df": [19.614536, 15.865419, 18.119753, 92.739627, 90.422135, 16.770233],
        "phase": [1.104260, 2, 89.933796, 0.335908],
        "joint": [5.449940, 2, 17.354536, 0.0145631],
    },
}


@pytest.mark.parametrize("reml", [True, False])
def test_satterthwaite_matches_lmertest(reml):
    fit, expected = fits.uneven_sleep(reml), LMERTEST[reml]
    table = fit.coef_table()
    assert_allclose(table[["se", "df"]].T, [expected["se"], expected["df"]], rtol=1e-5)
    assert_allclose(table.p_value, 2 * stats.t.sf(abs(table.estimate / table.se), table.df))
    assert_allclose(table.upper - table.estimate, stats.t.ppf(0.975, table.df) * table.se)
    assert_allclose(fit.anova().loc["phase"], expected["phase"], rtol=1e-4)
    assert_allclose(fit.test(["Days", "arm[T.y]"]).iloc[0], expected["joint"], rtol=1e-4)


@pytest.mark.slow
def test_reml_with_weights_an_offset_and_an_aliased_column_matches_lmertest():
    """m <- lmer(Reaction ~ Days + twice + arm + offset(Days^2) + (Days | Subject), d, weights = w)"""
    d = example("sleepstudy").assign(w=1 + np.arange(180) % 5, twice=lambda d: 2 * d.Days, arm=lambda d: d.Subject % 3)
    d = d[(d.index % 7 != 0) & (d.Days <= 2 + d.Subject % 9)]
    fit = gj.glmm("Reaction ~ Days + twice + arm + offset(Days^2) + (Days | Subject)", d, precision="w", reml=True)
    assert fit.log_likelihood == pytest.approx(-452.6796401, abs=1e-6)
    expected = [[261.685207, 12.723464, 20.240296], [1.896128, 3.106198, 12.553527], [0.400758, 9.589724, 16.265426]]
    assert_allclose(fit.coef_table()[["estimate", "se", "df"]], expected, rtol=1e-4)


def test_degrees_of_freedom_of_classical_designs():
    assert_allclose(fits.sleep(reml=True).coef_table().df, 17, rtol=1e-5)
    assert_allclose(fits.dyestuff().coef_table().df, 30, rtol=1e-5)  # a singular fit, as in lmerTest


def test_satterthwaite_with_crossed_factors_matches_lmertest():
    """coef(summary(lmer(diameter ~ 1 + (1 | plate) + (1 | sample), Penicillin, REML = FALSE)))"""
    assert_allclose(fits.penicillin().coef_table()[["se", "df"]], [[0.744596, 6.689053]], rtol=1e-4)


def test_terms_are_tested_as_by_type_two_sums_of_squares():
    frame = fits.uneven_sleep_frame()
    fit = gj.glmm("Reaction ~ arm * phase", frame, reml=True)
    arm, phase = (pd.get_dummies(frame[name]).to_numpy(float) for name in ("arm", "phase"))
    cells = (arm[:, :, None] * phase[:, None]).reshape(len(frame), -1)

    def left(*blocks):
        x = np.hstack(blocks)
        return np.sum((frame.Reaction - x @ np.linalg.lstsq(x, frame.Reaction)[0]) ** 2)

    squares = np.array([left(phase), left(arm), left(arm, phase)]) - [left(arm, phase), left(arm, phase), left(cells)]
    found = fit.anova()
    assert list(found.index) == ["arm", "phase", "arm:phase"] and list(found.df) == [1, 2, 2]
    assert_allclose(found.statistic, squares / found.df / (left(cells) / 113), rtol=1e-4)
    assert_allclose(found.df_denominator, 113, rtol=1e-4)


def test_an_empty_cell_leaves_fewer_degrees_of_freedom():
    frame = fits.uneven_sleep_frame().query("arm != 'y' or phase != 'c'")
    found = gj.glmm("Reaction ~ arm * phase", frame).anova()
    assert list(found.df) == [1, 2, 1] and found.p_value.notna().all()


def test_every_way_to_write_a_contrast_gives_wald_s_statistic():
    """b %*% solve(vcov(model)$cond[-1, -1], b), with b the periods' coefficients."""
    fit = fits.cbpp(gj.Laplace())
    second, third, fourth = names = list(fit.coef.index[1:])
    contrasts = [
        names,
        np.eye(4)[1:],
        np.eye(5)[1:4].tolist(),
        pd.DataFrame(np.tri(3), columns=names),
        [second, {third: 1, second: -1}, {fourth: 1, third: -1}, {fourth: 2}],  # one is redundant
        lambda params: [params["coef"][name] for name in names],
    ]
    for found in [fit.anova(), *map(fit.test, contrasts)]:
        assert_allclose(found.iloc[0], [24.948547, 3, np.nan, stats.chi2.sf(24.948547, 3)], rtol=1e-3)
    assert_allclose(fit.test(second, fit.coef[second] - 2 * fit.coef_se[second]).statistic, 4)


def test_sandwich_tests_use_sandwich_errors():
    fit = fits.sleep_by_hand()
    z = (fit.params["sigma"] - 20) / fit.sandwich_errors["sigma"]
    assert_allclose(fit.test("sigma", 20, sandwich=True).statistic, z**2)
    table = fits.uneven_sleep(False).coef_table(sandwich=True)
    assert_allclose(table.se, list(fits.uneven_sleep(False).sandwich_errors["coef"].values()))
    assert np.isinf(table.df).all()


def test_a_separating_term_has_no_wald_test():
    fit = fits.separated()
    assert fit.anova().p_value.isna().all() and fit.coef_table().p_value.isna().tolist() == [False] * 3 + [True]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["sd.Days | Subject"], "end of the range.*gj.compare"),
        ([[1, 2, 3]], "needs 2 or 6 columns"),
        ([{"coef": 1}], "stands for 2 parameters"),
        ([{"Days": np.nan}], "finite numbers"),
        ([["Days", "Days"], [0, 1]], "contradicts"),
        ([[0, 0]], "no free parameter"),
        (["Days", [0, 1]], "value must be"),
    ],
)
def test_bad_hypotheses_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        fits.sleep().test(*arguments)
