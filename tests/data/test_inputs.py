"""Features, labels and weights as users really have them."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.exceptions import NotFittedError

from gpuensemble.data.arrays import MAX_ROWS
from gpuensemble.data.labels import MAX_CLASSES
from tests.support import assert_same_trees, booster, exact_stump, raw_scores, table


def fitted_values(place, X, y, X_new=None, **parameters):
    X = np.asarray(X).reshape(len(y), -1)
    model = exact_stump(**parameters).fit(place.put(X), place.put(np.asarray(y, dtype=float)))
    return place.get(model.predict(place.put(X if X_new is None else np.asarray(X_new)[:, None])))


@pytest.mark.parametrize("dtype", [np.float64, np.int64, np.uint32])
@pytest.mark.parametrize("repeats", [1, 50])
def test_large_neighbours_are_told_apart(place, dtype, repeats):
    X, y = np.array([1700000000, 1700000001] * repeats, dtype=dtype), [0, 1] * repeats
    assert_allclose(fitted_values(place, X, y), y, atol=1e-6)


def test_integers_that_float64_would_merge_are_refused(place):
    X = np.array([[0, 2**60], [0, 2**60 + 1]])
    with pytest.raises(ValueError, match=r"Column 1 of X .* 2\*\*53"):
        booster().fit(place.put(X), [0, 1])
    assert_allclose(fitted_values(place, [2**60, 2**61], [0, 1]), [0, 1], atol=1e-6)


def test_float32_rows_meet_float64_thresholds_exactly(place):
    near = np.float32(0.1)
    X_new = np.tile(np.array([np.nextafter(near, 0), near, np.inf, -np.inf], np.float32), 20)
    X = [float(near) - 2e-12, float(near) - 1e-12]
    assert_allclose(fitted_values(place, X, [0, 1], X_new), [0, 1, 1, 0] * 20, atol=1e-6)


@pytest.mark.parametrize("repeats", [1, 20])
def test_infinity_is_a_value_and_nan_is_missing(place, repeats):
    X, y = [0, 1, np.inf, np.nan, np.nan] * repeats, [0, 0, 0, 1, 1] * repeats
    assert_allclose(fitted_values(place, X, y), y, atol=1e-6)


@pytest.mark.parametrize("y", [[0, 0, 1, 1, 0], [0, 0, 1, 1, 1]])
def test_missing_values_learn_their_direction(place, y):
    assert_allclose(fitted_values(place, [0, 1, 2, 3, np.nan], y), y, atol=1e-6)


@pytest.mark.parametrize(("y", "heavier"), [([0, 0, 0, 1], 0), ([0, 1, 1, 1], 1)])
def test_unforeseen_nan_follows_the_heavier_child(place, y, heavier):
    assert_allclose(fitted_values(place, np.arange(4.0), y, [np.nan] * 40), heavier, atol=1e-6)


@pytest.mark.parametrize("n_rows", [6, 20])
def test_the_largest_value_alone_can_be_split_off(place, n_rows):
    y = np.arange(n_rows) == n_rows - 1
    assert_allclose(fitted_values(place, np.arange(n_rows), y), y, atol=1e-6)


@pytest.mark.parametrize("factor", [1e-200, 3e-7, 1e5 / 3, 1e200])
def test_rescaling_rescales_the_model_and_nothing_else(place, factor):
    X, y = table()
    plain = booster().fit(X, y)
    scaled = booster().fit(place.put(X * factor), place.put(y * factor))
    assert_allclose(scaled.predict(X * factor) / factor, plain.predict(X), rtol=1e-9)
    assert_allclose(scaled.feature_importances_, plain.feature_importances_)
    assert scaled.score(X * factor, y * factor) == pytest.approx(plain.score(X, y))


def unaligned(X):
    out = np.empty(X.nbytes + 1, dtype=np.uint8)[1:].view(X.dtype).reshape(X.shape)
    out[:] = X
    return out


def read_only(X):
    X = X.copy()
    X.flags.writeable = False
    return X


FORMS = {
    "Fortran": np.asfortranarray,
    "strided": lambda a: np.repeat(a, 2, axis=-1)[..., ::2],
    "reversed": lambda a: np.flip(np.flip(a).copy()),
    "big-endian": lambda a: a.astype(">f8"),
    "unaligned": unaligned,
    "read-only": read_only,
    "list": lambda a: a.tolist(),
    "masked": np.ma.masked_invalid,
    "pandas": lambda a: pd.DataFrame(a) if a.ndim == 2 else pd.Series(a, index=-np.arange(len(a))),
    **{
        name: lambda a, name=name: a.astype(name)
        for name in [
            "uint8",
            "int16",
            "int32",
            "uint64",
            "float16",
            "float32",
            "longdouble",
            "object",
        ]
    },
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("n_classes", [0, 3])
def test_any_layout_or_dtype_gives_the_result_of_a_clean_copy(form, n_classes):
    rng = np.random.default_rng(0)
    clean = [rng.integers(0, n, shape) * 1.0 for n, shape in ((99, (300, 4)), (3, 300), (4, 300))]
    odd = [FORMS[form](a.copy()) for a in clean]
    expected, actual = booster(n_classes).fit(*clean), booster(n_classes).fit(*odd)
    assert_same_trees(expected, actual)
    assert_array_equal(raw_scores(actual, odd[0]), raw_scores(expected, clean[0]))
    for given, original in zip(odd, clean, strict=True):
        assert_array_equal(np.asarray(given, dtype=float), original)


def test_device_arrays_may_be_views_of_any_real_dtype(place):
    X = np.random.default_rng(0).integers(0, 2, (100, 8))
    y = X[::2] @ np.arange(8.0)
    expected = booster().fit(X[::2, ::-1], y)
    for dtype in (bool, np.int8, np.int64, np.float32):
        view = place.put(X.T.astype(dtype)).T[::2, ::-1]
        assert_same_trees(expected, booster().fit(view, y))


def test_masked_and_nullable_entries_are_missing():
    X, y = table(n_columns=2, missing=0.2)
    expected = booster().fit(X, y)
    masked = np.ma.array(np.nan_to_num(X, nan=7), mask=np.isnan(X))
    assert_same_trees(expected, booster().fit(masked, y))
    assert_same_trees(expected, booster().fit(pd.DataFrame(X).convert_dtypes(), y))
    assert_same_trees(expected, booster().fit(np.where(np.isnan(X), None, X), y))


@pytest.mark.parametrize(
    "labels",
    [
        np.array([False, True]),
        np.array([-3, 0, 4], dtype=np.int8),
        np.array([-3.0, 0.0, 4.0], dtype=np.float32),
        np.array([2**62, 2**62 + 1]),
        np.array(["1", "b", "安全"]),
        np.array(["a", "b"], dtype=object),
    ],
    ids=lambda labels: str(labels.dtype),
)
def test_labels_come_back_with_their_values_and_dtype(place, labels):
    X = np.arange(60.0)[:, None]
    y = labels[::-1].repeat(60 // len(labels))
    is_text = labels.dtype.kind in "UO"
    model = booster(2, learning_rate=1).fit(place.put(X), y if is_text else place.put(y))
    predicted = model.predict(place.put(X))
    assert_array_equal(predicted if is_text else place.get(predicted), y, strict=True)
    assert_array_equal(model.classes_, labels, strict=True)
    assert model.score(place.put(X), y) == 1


@pytest.mark.parametrize(
    ("y", "message"),
    [
        (["a", None, "b"], "missing labels"),
        (pd.array(["a", pd.NA, "b"]), "missing labels"),
        (["a", np.nan, "b"], "missing labels"),
        (np.array(["a", 1, "b"], dtype=object), "mixes labels"),
        ([0.5, 1, 2], "continuous"),
        ([1, 1, 1], "one class"),
    ],
)
def test_unusable_labels_are_refused(y, message):
    with pytest.raises(ValueError, match=message):
        booster(2).fit(np.eye(3), y)


@pytest.mark.parametrize("n_classes", [0, 3])
def test_whole_weights_are_repeated_rows_and_zero_drops_them(place, n_classes):
    X, y = table(400, 4, n_classes, missing=0.05)
    counts = np.random.default_rng(0).integers(0, 4, len(y))
    y[counts == 0] = 99
    weighted = booster(n_classes, max_bins=32).fit(*map(place.put, (X, y, counts)))
    repeated = booster(n_classes, max_bins=32).fit(X.repeat(counts, axis=0), y.repeat(counts))
    assert_array_equal(weighted.apply(X), repeated.apply(X))
    assert_allclose(raw_scores(weighted, X), raw_scores(repeated, X), rtol=1e-12)


def test_rows_of_weight_zero_do_not_shift_the_sampling(place):
    X, y = table()
    weights = np.random.default_rng(0).integers(0, 3, len(y)) * 1.3
    kept = weights > 0
    with_zeros = booster(subsample=0.7).fit(*map(place.put, (X, y, weights)))
    assert_same_trees(with_zeros, booster(subsample=0.7).fit(X[kept], y[kept], weights[kept]))


@pytest.mark.parametrize("weight", [1 / 200, 0.3, 1e-300])
def test_equal_small_weights_learn_as_weights_of_one(place, weight):
    X, y = table()
    weighted = booster().fit(place.put(X), y, place.put(np.full(len(y), weight)))
    assert_same_trees(weighted, booster().fit(X, y))


@pytest.mark.parametrize("n_classes", [0, 2])
@pytest.mark.parametrize(
    ("argument", "value"),
    [
        ("y", [0, 1, np.nan]),
        ("y", [0, 1, np.inf]),
        ("y", [0, 1]),
        ("y", [[[0]], [[1]], [[0]]]),
        ("sample_weight", [1, 1, np.nan]),
        ("sample_weight", [1, 1, np.inf]),
        ("sample_weight", [1, 1, -1]),
        ("sample_weight", [0, 0, 0]),
        ("sample_weight", [1, 1]),
        ("X", np.empty((0, 2))),
        ("X", np.empty((3, 0))),
        ("X", [1, 2, 3]),
        ("X", np.eye(3) * 1j),
    ],
)
def test_bad_input_is_named_and_loses_nothing(place, n_classes, argument, value):
    good = {"X": np.eye(3), "y": [0, 1, 0], "sample_weight": [1, 1, 1]}
    bad = {name: place.put(np.asarray(v)) for name, v in {**good, argument: value}.items()}
    fresh, fitted = booster(n_classes), booster(n_classes).fit(*table(n_classes=n_classes))
    before = dict(vars(fitted))
    for model in (fresh, fitted):
        with pytest.raises(ValueError, match=rf"\b{argument}\b"):
            model.fit(**bad)
    assert vars(fitted).keys() == before.keys()
    assert all(value is before[name] for name, value in vars(fitted).items())
    with pytest.raises(NotFittedError):
        fresh.predict(good["X"])


def test_what_is_not_a_matrix_of_numbers_is_refused_with_the_cause():
    with pytest.raises(ValueError, match="not a rectangular"):
        booster().fit([[1, 2], [3]], [0, 1])
    with pytest.raises(ValueError, match="Column 1 of X must hold numbers"):
        booster().fit([[1, "a"], [2, "b"]], [0, 1])


def test_column_names_are_kept_and_checked():
    names = ["a b", "a_b", "x[0]", "$k$", "<b>", "安全特征0"]
    X, y = table(n_columns=6)
    frame = pd.DataFrame(X, columns=names)
    model = booster().fit(frame, y)
    assert model.feature_names_in_.tolist() == names
    assert_array_equal(model.predict(frame[["a_b", "a b", *names[2:]]]), model.predict(frame))
    with pytest.raises(ValueError, match="missing:\n- <b>"):
        model.predict(frame.drop(columns="<b>"))
    with pytest.raises(ValueError, match="unseen at fit time:\n- new"):
        model.predict(frame.rename(columns={"a b": "new"}))


def test_input_past_a_limit_is_refused_at_once():
    with pytest.raises(ValueError, match=f"at most {MAX_ROWS:,}"):
        booster().fit(np.broadcast_to(np.int8(0), (MAX_ROWS + 1, 1)), [0])
    y = np.arange(MAX_CLASSES + 1)
    with pytest.raises(ValueError, match=f"limit is {MAX_CLASSES:,}"):
        booster(2).fit(y[:, None], y)


def test_a_score_too_bad_for_a_float_is_minus_infinity():
    X, y = table()
    assert booster().fit(X, 1e200 * y).score(X, y) == -np.inf
