"""Each plot holds the numbers and names that it should, and draws without a warning."""

import io
import subprocess
import sys

import matplotlib
import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import metrics
from sklearn.exceptions import NotFittedError

import gpuensemble as ge
from gpuensemble import inspection, plot
from tests.support import booster, table

matplotlib.use("agg")

NAMES = ["$k$", r"$\nonsense{$", "<b>", "安全特征0", "_hidden"]


@pytest.fixture(autouse=True)
def draw_and_close():
    yield
    try:
        for number in pyplot.get_fignums():
            pyplot.figure(number).canvas.draw()
    finally:
        pyplot.close("all")


def svg_of(ax):
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        ax.figure.savefig(text := io.StringIO(), format="svg")
    return text.getvalue().replace("&lt;", "<").replace("&gt;", ">")


def row_names(ax):
    return [label.get_text() for label in ax.get_yticklabels()]


def adaboost(X, y):
    return ge.AdaBoostClassifier(n_estimators=4, keep_sample_weights=True, random_state=0).fit(X, y)


def test_matplotlib_is_imported_on_first_use_and_its_absence_is_explained():
    code = """
import sys, gpuensemble
assert not {"matplotlib", "numba", "gpuensemble.inspection"} & set(sys.modules)
gpuensemble.inspection.shap_values
sys.modules["matplotlib"] = None
gpuensemble.plot
"""
    error = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    assert 'pip install ".[plot]"' in error.splitlines()[-1]


def test_importances_stand_side_by_side_as_shares():
    gain = inspection.Importances("gain", list("abc"), np.array([1.0, 7.0, 2.0]))
    repeats = np.array([[0.0, 0.0], [0.1, 0.3], [0.2, 0.2]])
    other = inspection.Importances("permutation", list("abc"), repeats.mean(axis=1), repeats)
    _, given = pyplot.subplots()
    assert plot.importances([gain, other], max_features=2, ax=given) is given
    assert row_names(given) == ["b", "c"]
    assert_allclose([bar.get_width() for bar in given.patches], [0.7, 0.2, 0.5, 0.5])
    assert [bar.get_width() for bar in plot.importances(gain).patches] == [7, 2, 1]
    with pytest.raises(ValueError, match="same features"):
        plot.importances([gain, inspection.Importances("gain", list("cba"), gain.values)])


def test_shap_summary(place):
    X, y = table(60, 3, n_classes=3, missing=0.1)
    shap = inspection.shap_values(booster(3).fit(X, y), place.put(X))
    ax = plot.shap_summary(shap, output=shap.output_names[1], max_rows=30)
    values = place.get(shap.values)[:, :, 1]
    order = np.argsort(-np.abs(values).mean(axis=0))
    assert row_names(ax) == [shap.feature_names[i] for i in order]
    for row, (dots, feature) in enumerate(zip(ax.collections, order, strict=True)):
        assert_array_equal(dots.get_offsets()[:, 0], values[::2, feature])
        assert np.abs(dots.get_offsets()[:, 1] - row).max() < 0.5
        red, _, blue, _ = dots.get_facecolors().T
        assert (red - blue)[np.nanargmax(X[::2, feature])] > 0.5
        assert (red == blue)[np.isnan(X[::2, feature])].all()
    with pytest.raises(ValueError, match="output must be"):
        plot.shap_summary(shap)


def test_training_curves():
    X, y = table(n_classes=2)
    model = booster(2, eval_metric=["auc", "log_loss"]).fit(X, y, X_val=X[:50], y_val=y[:50])
    history = model.evals_result_["validation"]
    training, validation, _ = plot.training_curves(model).lines
    assert_array_equal(training.get_xydata().T, [[1, 2, 3], model.train_score_])
    assert_array_equal(validation.get_xydata().T, [[1, 2, 3], history["log_loss"]])
    _, own_scale = plot.training_curves(model, metric="auc").figure.axes
    assert_array_equal(own_scale.lines[0].get_ydata(), history["auc"])
    assert len(plot.training_curves(booster().fit(X, y)).lines) == 1


def test_a_search_and_its_final_fit_are_drawn_by_how_far_they_went():
    model = ge.GradientBoostingRegressor(random_state=0).fit(*table())
    training, search, kept = plot.training_curves(model).lines
    assert_allclose(search.get_xdata()[:2], [0.5, 1.0])
    best = search.get_xdata()[np.argmin(search.get_ydata())]
    assert_allclose([training.get_xdata()[-1], kept.get_xdata()[0]], 1.2 * best, atol=0.06)


@pytest.mark.parametrize("loss", ["squared_error", "absolute_error"])
def test_both_curves_have_one_unit(loss):
    X, y = table()
    training, validation, _ = plot.training_curves(
        booster(loss=loss).fit(X, y, X_val=X, y_val=y)
    ).lines
    assert_allclose(training.get_ydata(), validation.get_ydata(), rtol=1e-4)


def test_out_of_bag():
    forest = ge.RandomForestRegressor(9, oob_score=True, random_state=0).fit(*table())
    (line,) = plot.out_of_bag(forest).lines
    assert_array_equal(line.get_xydata().T, [np.arange(1, 10), forest.oob_scores_])


def test_adaboost_by_round(place):
    X, y = table(50, 2, n_classes=2)
    model, data = adaboost(X, y), (place.put(X), place.put(y))
    member, ensemble = plot.adaboost_errors(model, {"training": data}).lines
    assert_array_equal(member.get_ydata(), model.estimator_errors_)
    assert ensemble.get_ydata()[-1] == 1.0 - model.score(X, y)
    assert_array_equal(
        plot.member_weights(model).patches[0].get_data()[0], model.estimator_weights_
    )
    drawn = plot.sample_weights(model).images[0].get_array()
    assert_array_equal(np.sort(drawn, axis=0), np.sort(model.sample_weights_.T * 50, axis=0))
    _, third = plot.decision_boundary(model, *data, rounds=[1, 3], resolution=9)
    assert_allclose(third.collections[0].get_sizes() / model.sample_weights_[2], 14 * 50)


def test_rounds_that_never_ran_are_not_drawn():
    model = adaboost([[0], [1]], [0, 1])
    assert plot.adaboost_errors(model).lines[0].get_ydata().tolist() == [0.0]


@pytest.mark.parametrize("n_classes", [0, 3])
def test_a_boundary_is_the_prediction_after_its_round(n_classes):
    X, y = table(80, 2, n_classes, missing=0.05)
    _, given = pyplot.subplots(1, 2)
    panels = plot.decision_boundary(
        booster(n_classes).fit(X, y), X, y, rounds=[3, 1], resolution=7, ax=given
    )
    assert list(panels) == list(given)
    for panel, n_rounds in zip(panels, [3, 1], strict=True):
        left, right, bottom, top = panel.images[0].get_extent()
        grid = [[a, b] for b in np.linspace(bottom, top, 7) for a in np.linspace(left, right, 7)]
        expected = booster(n_classes, n_estimators=n_rounds).fit(X, y).predict(grid)
        assert_array_equal(panel.images[0].get_array().ravel(), expected)


@pytest.mark.parametrize("max_depth", [0, 3, None])
@pytest.mark.parametrize("size", [None, (6, 3)])
def test_a_trees_boxes_do_not_overlap(max_depth, size):
    model = ge.DecisionTreeClassifier(max_depth=4, random_state=0).fit(*table(n_classes=4))
    ax = plot.tree(model, max_depth=max_depth, ax=size and pyplot.subplots(figsize=size)[1])
    ax.figure.canvas.draw()
    boxes = [t.get_bbox_patch().get_window_extent() for t in ax.texts if "cover" in t.get_text()]
    depths = inspection.tree_table(model).depth
    assert len(boxes) == np.count_nonzero(depths <= (4 if max_depth is None else max_depth))
    assert all(box.count_overlaps(boxes) == 1 for box in boxes)


@pytest.mark.filterwarnings("ignore:Glyph" if matplotlib.__version_info__ < (3, 11) else "error")
def test_names_stay_text():
    X, y = table(n_classes=5)
    frame, labels = pd.DataFrame(X, columns=NAMES), np.array(NAMES)[y]
    forest = ge.RandomForestClassifier(30, oob_score=True, random_state=0).fit(frame, labels)
    gain, pair = inspection.feature_importances(forest), frame[NAMES[1::2]]
    for ax in (
        plot.importances(gain),
        plot.importances(dict.fromkeys(NAMES, gain), max_features=1),
        plot.shap_summary(inspection.shap_values(forest, frame), output=NAMES[1]),
        plot.out_of_bag(dict.fromkeys(NAMES, forest)),
        plot.decision_boundary(ge.DecisionTreeClassifier().fit(pair, labels), pair, labels),
        plot.tree(forest),
    ):
        drawn = svg_of(ax)
        assert [name for name in NAMES if name not in drawn] == []


def test_a_glyph_is_taken_from_another_font():
    result = inspection.Importances("gain", ["\N{CIRCLED LATIN CAPITAL LETTER A}"], np.ones(1))
    _, spare = plot.importances(result).get_yticklabels()[0].get_fontfamily()
    assert "Last Resort" not in spare


def test_scikit_learns_displays_take_our_models():
    X, y = table(n_classes=2)
    model = booster(2).fit(X, y)
    matrix = metrics.ConfusionMatrixDisplay.from_estimator(model, X, y).confusion_matrix
    assert matrix.trace() / 200 == model.score(X, y)
    assert metrics.RocCurveDisplay.from_estimator(model, X, y).roc_auc > 0.7
    assert metrics.PrecisionRecallDisplay.from_estimator(model, X, y).average_precision > 0.7
    model = booster().fit(X, y)
    assert_array_equal(
        metrics.PredictionErrorDisplay.from_estimator(model, X, y).y_pred, model.predict(X)
    )


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (plot.training_curves, "a gradient boosting model"),
        (plot.out_of_bag, "oob_score=True"),
        (plot.adaboost_errors, "an AdaBoost model"),
        (plot.member_weights, "an AdaBoost model"),
        (plot.sample_weights, "keep_sample_weights=True"),
        (lambda model: plot.tree(model, 99), "index must be"),
        (lambda model: plot.decision_boundary(model, np.ones((3, 5))), "two columns"),
        (lambda model: plot.decision_boundary(model, np.eye(2), rounds=[1]), "staged_predict"),
        (lambda model: plot.decision_boundary(model, np.eye(2), [0, 7]), "label 7"),
    ],
)
def test_the_wrong_model_or_data_is_named(draw, message):
    forest = ge.RandomForestClassifier(2)
    with pytest.raises(NotFittedError):
        draw(forest)
    with pytest.raises(ValueError, match=message):
        draw(forest.fit(*table(30, 2, n_classes=2)))
    assert pyplot.get_fignums() == []
