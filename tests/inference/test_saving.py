"""A loaded fit is the saved one, and a file that is not intact is refused."""

import copy
import datetime
import decimal
import io
import json
import os
import stat
import zipfile
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import glmm_jax as gj
from glmm_jax.formula import saved_columns
from glmm_jax.inference import archive, encoding
from tests.formula.frames import example
from tests.inference import fits

VERSION_1 = Path(__file__).parent / "version_1"


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("saved") / "model.fit"


def reloaded(fit, path, *model, **code):
    fit.save(path)
    with jax.enable_x64(False):
        loaded = gj.load(path, *model, **code)
    assert type(loaded) is type(fit) and str(loaded) == str(fit)
    assert_array_equal(loaded.entries.values, fit.entries.values)
    assert_array_equal(loaded.covariance, fit.covariance)
    return loaded


def resealed(fit, path, change):
    """An edit that also mends the checksum."""
    fit.save(path)
    members = archive.read_members(path)
    del members["sha256"]
    document = json.loads(members["fit.json"])
    change(document, members)
    archive.write_members(path, members | {"fit.json": json.dumps(document).encode()})
    return path


@pytest.mark.parametrize(
    "make", [fits.cbpp, fits.dyestuff, fits.separated, lambda: fits.sleep(reml=True), fits.penicillin]
)
def test_a_loaded_formula_does_all_that_the_original_does(make, path):
    fit = make()
    loaded = reloaded(fit, path)
    for use in (
        lambda fit: fit.confint("profile", parameters=fit.parameter_names[0]),
        lambda fit: fit.coef_table(),
        lambda fit: fit.anova(),
        lambda fit: fit.simulate(2, 0),
        lambda fit: fit.predict().to_frame(),
    ):
        pd.testing.assert_frame_equal(use(loaded), use(fit))
    assert gj.compare(fit, loaded).aic.nunique() == 1


def test_dropped_rows_labels_and_functions_survive(path):
    frame = example("sleepstudy").set_axis(pd.Index([f"row {k}" for k in range(180)], name="visit"))
    frame = frame.assign(
        Days=frame.Days.mask(frame.Subject == 308), Subject="$" + frame.Subject.astype(str), secret=1.5
    )
    functions = {"half": lambda x: x / 2, "unused": abs}
    fit = gj.glmm("Reaction ~ scale(half(Days)) + (Days | Subject)", frame, functions=functions)
    loaded = reloaded(fit, path, functions={"half": lambda x: 0.5 * x})
    pd.testing.assert_index_equal(loaded.index, fit.index)
    pd.testing.assert_frame_equal(loaded.simulate(1, 0, frame=frame[-3:]), fit.simulate(1, 0, frame=frame[-3:]))
    assert loaded.n_dropped == 10 and b"secret" not in path.read_bytes()
    with pytest.raises(gj.LoadError, match=r"your function 'half'.*functions="):
        gj.load(path)
    with pytest.raises(gj.LoadError, match="log likelihood was"):
        gj.load(path, functions={"half": np.sqrt})


def test_a_family_of_one_s_own_is_passed_again(path):
    family = gj.families.define_family("binomial", lambda y, row: -((y - row.eta) ** 2) / 2)
    reloaded(gj.glmm("Yield ~ 1", example("dyestuff2"), family), path, family=family)
    with pytest.raises(gj.LoadError, match="family="):
        gj.load(path)


def test_a_hand_written_model_is_passed_again_and_checked(path):
    fit = fits.sleep_by_hand()
    loaded = reloaded(fit, path, fits.SLOPES)
    jax.tree.map(assert_array_equal, (loaded.params, loaded.modes, loaded.data), (fit.params, fit.modes, fit.data))
    with pytest.raises(gj.LoadError, match="model="):
        gj.load(path)
    with pytest.raises(gj.LoadError, match="log likelihood was"):
        gj.load(path, fits.SLOPES, data=gj.group(fit.data.rows, np.arange(180) % 18))


class Params(NamedTuple):
    mean: np.ndarray
    spread: float
    link: object


def test_whatever_is_code_is_asked_for_by_name(path):
    normal = jax.scipy.stats.norm.logpdf
    model = gj.Model(
        lambda p, b, y, arm: normal(y, p.link(p.mean[arm]) + b),
        lambda p, b, arm: normal(b, 0, p.spread),
        0.0,
        concave=True,
    )
    days = [datetime.date(2020, 1, day) for day in range(1, 8)]  # the last has no rows
    y, by = np.random.default_rng(0).normal(size=18) + np.arange(18) % 6, days[:6] * 3
    data = gj.group(y, by, subjects={day: day.day % 2 for day in days}, weights=np.arange(1, 8))
    code = {
        "params": Params(np.array([1.0, 2.0]), 1.0, lambda x: x),
        "constraints": {"spread": gj.Bijection(jnp.exp, jnp.log)},
        "log_prior": lambda p: -p.spread,
    }
    fit = gj.fit(model, data=data, method=gj.Laplace(), fixed={"mean": np.array([False, True])}, **code)
    loaded = reloaded(fit, path, model, **code)
    assert loaded.data.labels.tolist() == days and loaded.params.mean[1] == 2
    jax.tree.map(assert_array_equal, loaded.data, fit.data)
    for name in code:
        with pytest.raises(gj.LoadError, match=f"{name}="):
            gj.load(path, model, **{**code, name: None})


def test_version_1_files_open():
    """These files are never written again."""
    fit = gj.load(VERSION_1 / "cbpp.fit")
    assert_allclose(
        [fit.log_likelihood, fit.coef["Intercept"], fit.coef_se["Intercept"]], [-91.98335, -1.39923, 0.23351], atol=1e-5
    )
    assert_allclose(gj.load(VERSION_1 / "penicillin.fit").log_likelihood, fits.penicillin().log_likelihood)
    assert_allclose(gj.load(VERSION_1 / "by_hand.fit", fits.SLOPES).params["beta"], [251.4051, 10.4673], atol=1e-4)


def test_a_file_s_own_coordinates_are_used(path):
    """As if an earlier release had ordered θ otherwise and scaled a column differently."""
    fit = fits.sleep()
    fit.save(path)
    document = archive.read(path)
    result, size = document["result"], fit.n_parameters
    mean, dispersion = document["formula"]["predictors"].values()
    scale = np.where(np.arange(size) == mean["theta"][1], 0.5, 1)
    mean["transform"], mean["origin"] = mean["transform"] * [1, 2], mean["origin"] / [1, 2]
    result["theta"] = (scale * result["theta"])[::-1]
    result["covariance"] = (np.outer(scale, scale) * result["covariance"])[::-1, ::-1]
    for part in (mean, dispersion, *mean["random"]):
        part["theta"] = [size - 1 - j for j in part["theta"]]
    archive.write(path, document)
    assert_allclose(gj.load(path).covariance, fit.covariance, atol=1e-9)


@pytest.mark.parametrize(
    "column",
    [
        pd.Series([2**62 + 1, None, 3], dtype="Int64"),
        pd.Series(["b", np.nan, "\ud800\x00"], dtype=object),
        pd.Series(["b", "a", "b"]),
        pd.Series(pd.Categorical(["lo", "hi"], ["lo", "mid", "hi"], ordered=True)),
        pd.cut(pd.Series([0.5, 7.0, 2.0]), [0, 1, 5, np.inf]),
        pd.Series(pd.date_range("2020-03-28", periods=3, tz="Europe/Paris")),
        pd.Series(pd.date_range("2020-03-28", periods=3, tz="+05:30")),
        pd.Series(pd.period_range("2020-01", periods=3, freq="M")),
        pd.Series(pd.to_timedelta([1, 2], "D")),
        pd.Series([datetime.date(2020, 1, 1), datetime.time(12), decimal.Decimal("1.10"), (1, "a"), b"x"]),
        pd.Series([0.1, np.nan, -np.inf], dtype=np.float32),
    ],
)
def test_columns_and_row_labels_keep_their_types(column, path):
    indexes = [
        pd.Index(column, name=3, dtype=column.dtype),
        pd.MultiIndex.from_arrays([range(len(column))] * 2, names=["a", None]),
    ]
    archive.write(
        path, {"column": saved_columns.encode_column(column), "indexes": list(map(saved_columns.encode_index, indexes))}
    )
    document = archive.read(path)
    pd.testing.assert_series_equal(saved_columns.decode_column(document["column"]), column)
    for record, index in zip(document["indexes"], indexes, strict=True):
        pd.testing.assert_index_equal(saved_columns.decode_index(record, len(column)), index)


def test_methods_keep_their_points(path):
    mixture = gj.Mixture(np.array([-1.0, 1.0]), weights=[1, 2], df=np.inf)
    for method in (gj.Importance(64, jax.random.key(5), proposal=mixture), gj.Quadrature(9, "sinh")):
        archive.write(path, {"method": encoding.encode_method(method)})
        found = encoding.decode_method(archive.read(path)["method"])
        leaves = [jax.tree.leaves(rule.prepare(1, np.dtype(float))) for rule in (found, method)]
        jax.tree.map(assert_array_equal, *leaves)


def test_a_failed_save_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch):
    target = tmp_path / "model.fit"
    fits.dyestuff().save(target)
    target.chmod(0o600)
    fits.dyestuff().save(target)
    before = target.read_bytes()

    def full(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=r"No space.*model\.fit"):
        fits.sleep().save(target)
    assert target.read_bytes() == before and list(tmp_path.iterdir()) == [target]
    assert stat.S_IMODE(target.stat().st_mode) == 0o600


def test_truncated_edited_and_newer_files_are_refused(path):
    content = (VERSION_1 / "cbpp.fit").read_bytes()
    for size in [0, *range(1, len(content), 397), len(content) - 1]:
        path.write_bytes(content[:size])
        with pytest.raises(gj.LoadError, match="truncated or damaged"):
            gj.load(path)
    members = archive.read_members(VERSION_1 / "cbpp.fit")
    for old, new, message in [
        (b'"converged": true', b'"converged": false', "edited"),
        (b'"version": 1', b'"version": 2', "newer"),
    ]:
        with zipfile.ZipFile(path, "w") as edited:
            for name, member in members.items():
                edited.writestr(name, member.replace(old, new))
        with pytest.raises(gj.LoadError, match=message):
            gj.load(path)


@pytest.mark.parametrize(
    "call", ["open({!r}, 'w')", "__import__('pathlib').Path({!r}).touch()", 'I(eval(\'open("{}", "w")\'))']
)
def test_a_formula_in_a_file_runs_no_code(call, path, tmp_path):
    def change(document, _):
        document["formula"]["formulas"]["mean"] += " + " + call.format(str(tmp_path / "made"))

    with pytest.raises(gj.LoadError):
        gj.load(resealed(fits.dyestuff(), path, change))
    assert not (tmp_path / "made").exists()


def test_a_pickled_array_is_not_opened(path):
    buffer = io.BytesIO()
    np.save(buffer, np.array([{}], object))
    with pytest.raises(gj.LoadError, match="not plain data"):
        gj.load(resealed(fits.dyestuff(), path, lambda _, members: members.update({"arrays/0.npy": buffer.getvalue()})))


@settings(max_examples=300)
@given(st.data())
def test_a_changed_byte_is_refused_or_changes_nothing(path, data):
    content = bytearray((VERSION_1 / "cbpp.fit").read_bytes())
    content[-1 - data.draw(st.integers(0, len(content) - 1))] ^= data.draw(st.integers(1, 255))
    path.write_bytes(content)
    try:
        found = archive.read(path)
    except gj.LoadError:
        return
    np.testing.assert_equal(found, archive.read(VERSION_1 / "cbpp.fit"))


def places(node):
    for key in node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
        yield node, key
        yield from places(node[key])


@settings(max_examples=40)
@given(st.randoms(), st.sampled_from([None, -1, 10**12, 0.5, "x", [], {}, [[0]], {"$array": 1}, {"$float": "nan"}]))
def test_a_malformed_document_is_refused_or_gives_the_same_estimates(path, random, value):
    def change(document, _):
        parent, key = random.choice(list(places(document)))
        parent[key] = copy.deepcopy(value)

    try:
        loaded = gj.load(resealed(fits.dyestuff(), path, change))
    except gj.LoadError:
        return
    assert_allclose(loaded.entries.values, fits.dyestuff().entries.values)
    assert "Yield" in loaded.summary()
