"""Simulated responses have the model's moments and the user's labels."""

import copy
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import glmm_jax as gj
from tests.formula.frames import example
from tests.prediction import fits


def test_gaussian_draws_have_the_marginal_mean_and_covariance():
    fit = fits.sleep()
    draws = fit.simulate(8000, 1).to_numpy()
    sd, rho = fit.variance_components["sd"].to_numpy(), fit.variance_components["corr[Days]"][0]
    z = np.column_stack([np.ones(10), np.arange(10)])
    covariance = z @ (np.outer(sd, sd) * [[1, rho], [rho, 1]]) @ z.T + fit.family_params["sigma"] ** 2 * np.eye(10)
    whitened = np.linalg.solve(np.linalg.cholesky(covariance), draws.reshape(18, 10, -1) - (z @ fit.coef)[:, None])
    assert np.abs(whitened.mean(-1)).max() < 4 / 8000**0.5
    np.testing.assert_allclose(np.cov(whitened[:2].reshape(20, -1)), np.eye(20), atol=0.055)


def test_held_effects_leave_only_the_residual_variance():
    fit, frame = fits.sleep(), example("sleepstudy")
    own = fit.random_effects["Subject"].loc[frame.Subject].to_numpy()
    for effects, b in {"conditional": own, "zero": 0 * own}.items():
        draws, line = fit.simulate(1000, 2, effects=effects), b + fit.coef.to_numpy()
        np.testing.assert_allclose(draws.mean(axis=1), line[:, 0] + line[:, 1] * frame.Days, atol=3.3)
        assert draws.std(axis=1).mean() == pytest.approx(fit.family_params["sigma"], rel=0.01)


def test_a_seed_repeats_and_more_columns_extend():
    fit = fits.cbpp()
    pd.testing.assert_frame_equal(fit.simulate(3, 7), fit.simulate(2000, 7).iloc[:, :3])
    assert not fit.simulate(3, 7).equals(fit.simulate(3, 8))
    assert not fit.simulate(3).equals(fit.simulate(3))
    assert (fit.simulate(200, 0).max(axis=1) <= example("cbpp")["size"]).all()


@pytest.mark.parametrize("signs", [(-1, 1), (1, -1)])
def test_seeded_results_do_not_depend_on_the_signs_of_the_factors_columns(signs):
    fit = fits.sleep()
    flips = np.ones(len(fit.estimate.theta))
    flips[fit.quantities.components[0].coordinates] = np.array(signs)[[0, 0, 1]]
    theta, covariance = flips * fit.estimate.theta, np.outer(flips, flips) * fit.estimate.covariance
    mirrored = replace(fit.estimate, theta=theta, covariance=covariance, modes=fit.estimate.modes * signs)
    other = gj.FormulaFit(fit.model, fit.data, mirrored, fit.design, fit.outcome, fit.submodels, False, True)
    np.testing.assert_allclose(other.simulate(3, 1), fit.simulate(3, 1))
    np.testing.assert_allclose(other.residuals("quantile", seed=1), fit.residuals("quantile", seed=1))
    np.testing.assert_allclose(other.predict(interval="confidence"), fit.predict(interval="confidence"))
    np.testing.assert_allclose(other.random_effects["Subject"], fit.random_effects["Subject"])


def test_new_rows_keep_labels_and_share_a_new_groups_effects():
    frame = pd.DataFrame({"Days": [9, 9, np.nan, 9], "Subject": [1, 1, 1, 2]}, index=list("wxyz"))
    draws = fits.sleep().simulate(4000, 0, frame=frame)
    assert list(draws.index) == list("wxyz") and draws.loc["y"].isna().all()
    assert draws.T.corr().loc["w", ["x", "z"]].tolist() == pytest.approx([0.84, 0], abs=0.04)


def test_ordinal_draws_are_the_users_levels():
    assert np.unique(fits.wine().simulate(20, 0)).tolist() == [1, 2, 3, 4, 5]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [({"n": 0}, "n must"), ({"seed": 0.5}, "seed must"), ({"effects": "old"}, "'new'"), ({"n": 10**8}, "limit")],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        fits.sleep().simulate(**arguments)


def test_progress_is_shown_on_request(capsys):
    fits.sleep().simulate(2, 0, progress=True)
    assert "Simulating" in capsys.readouterr().err


def test_hand_written_model():
    fit = fits.by_hand()
    with jax.enable_x64(False):
        draws = fit.simulate(4000, 0).set_axis(fits.shuffled_sleep().index).sort_index()
    between, within = fit.params["sd"] ** 2, fit.params["sigma"] ** 2
    np.testing.assert_allclose(draws[:10].mean(axis=1), np.polyval(fit.params["beta"][::-1], range(10)), atol=3)
    np.testing.assert_allclose(np.cov(draws[10:20]), between + within * np.eye(10), rtol=0.1)
    assert fit.simulate(1000, 0, effects="conditional").var(axis=1).mean() == pytest.approx(within, rel=0.02)


def test_whole_subjects_of_any_length_and_a_table():
    fit = copy.copy(fits.by_hand())
    by = np.random.default_rng(0).permutation(np.repeat(np.arange(18), np.arange(18) % 6 + 1))
    fit.model = replace(fit.model, whole_subjects=True)
    fit.data = gj.group({"y": np.zeros(len(by))}, by, subjects={"level": 100.0 * np.arange(18)})
    fit.sampler = gj.Sampler("y", lambda key, p, b, rows, mask, s: b + jnp.cumsum(mask), lambda key, p, s: s["level"])
    np.testing.assert_array_equal(fit.simulate(1, 0)[0], 100 * by + pd.Series(by).groupby(by).cumcount() + 1)


def test_a_missing_or_faulty_sampler_is_explained():
    fit = copy.copy(fits.by_hand())
    good, fit.sampler = fit.sampler, None
    with pytest.raises(TypeError, match="needs a sampler"):
        fit.simulate()
    for change, message in [
        ({"column": "z"}, "column 'z'"),
        ({"effects": lambda key, params: jnp.zeros(2)}, "laid out like"),
        ({"observation": lambda key, params, b, row: jnp.zeros(2)}, "must have shape"),
    ]:
        fit.sampler = replace(good, **change)
        with pytest.raises(ValueError, match=message):
            fit.simulate()
