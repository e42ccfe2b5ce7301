"""Sparse matrices give the model of their dense form."""

import pickle
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse

import gpuensemble as ge
from tests.support import FAMILIES, answers, small, table

families = pytest.mark.parametrize("kind", FAMILIES)


def holey(n_rows=120):
    X, y = table(n_rows, 6, n_classes=2, missing=0.05)
    X[np.random.default_rng(1).random(X.shape) < 0.6] = 0.0
    X[[0, 50, -1]] = 0.0
    return X, y


def untidy(X):
    """CSR with every cell stored twice, zeros too, in descending order."""
    n_rows, n_columns = X.shape
    indices = np.tile(np.arange(n_columns)[::-1], 2 * n_rows)
    entries = np.tile(X[:, ::-1] / 2, 2).ravel(), indices, np.arange(n_rows + 1) * 2 * n_columns
    return sparse.csr_array(entries, shape=X.shape)


FORMS = [
    *(getattr(sparse, f"{name}_array") for name in ("csr", "csc", "coo", "lil", "dok", "bsr")),
    sparse.csr_matrix,
    sparse.csc_matrix,
    untidy,
    lambda X: untidy(X).tocoo(),
    lambda X: pd.DataFrame(X).astype(pd.SparseDtype(float, 0.0)),
]


@families
def test_every_form_gives_the_dense_model_and_stays_as_it_was(kind):
    X, y = holey()
    weights = np.arange(len(y)) % 3
    dense = small(kind).fit(X, y, weights)
    for form in FORMS:
        matrix = form(X)
        before = pickle.dumps(matrix)
        model = small(kind).fit(matrix, y, weights)
        assert_array_equal(answers(model, X), answers(dense, X))
        assert_array_equal(answers(dense, matrix), answers(dense, X))
        assert isinstance(matrix, pd.DataFrame) or pickle.dumps(matrix) == before


@pytest.mark.parametrize("dtype", [bool, np.int8, np.uint32, np.int64, np.float32])
def test_any_dtype_and_no_entries(dtype):
    X, y = holey()
    for dense in (np.nan_to_num(abs(X) * 9).astype(dtype), np.zeros(X.shape, dtype)):
        matrix, forest = sparse.csr_array(dense), small(ge.RandomForestRegressor)
        assert_array_equal(
            forest.fit(matrix, y).predict(matrix), forest.fit(dense, y).predict(dense)
        )


def test_the_other_ways_in():
    X, y = holey(5000)
    results = []
    for matrix in (X, sparse.csc_array(X)):
        forest = small(ge.RandomForestRegressor, oob_score=True).fit(matrix, y)
        isolation = small(ge.IsolationForest, contamination=0.1).fit(matrix)
        booster = ge.GradientBoostingClassifier(learning_rate=0.5, random_state=0)
        results.append(
            [
                forest.oob_prediction_,
                forest.predict_quantiles(matrix),
                forest.decision_path(matrix)[0].indices,
                forest.score(matrix, y),
                isolation.decision_function(matrix),
                booster.fit(matrix[:300], y[:300]).predict_proba(matrix),
                booster.fit(matrix[:300], y[:300], X_val=matrix, y_val=y).apply(matrix),
                booster.fit(matrix[:300], y[:300], X_val=X, y_val=y).apply(matrix),
            ]
        )
    for dense, other in zip(*results, strict=True):
        assert_array_equal(other, dense)


@families
def test_memory_follows_the_entries(kind):
    X = sparse.random_array((20_000, 20_000), density=1e-4, format="csr", rng=0)
    y = np.arange(20_000) % 2
    X = X + sparse.csr_array((y, np.zeros_like(y), np.arange(20_001)), shape=X.shape)
    model = small(kind)
    answers(model.fit(sparse.csr_array(holey()[0]), holey()[1]), X[:, :6])
    tracemalloc.start()
    try:
        answers(model.fit(X, y), X)
        assert tracemalloc.get_traced_memory()[1] < 100e6  # a byte a cell would be 400 MB
    finally:
        tracemalloc.stop()


def test_what_cannot_be_used_is_refused():
    X, tree = sparse.eye_array(3, format="csr"), ge.DecisionTreeRegressor(categorical_features=[0])
    with pytest.raises(ValueError, match="categorical_features"):
        tree.fit(X, [0, 1, 2])
    with pytest.raises(ValueError, match="categorical_features"):
        tree.fit(np.eye(3), [0, 1, 2]).predict(X)
    with pytest.raises(ValueError, match="X_val is sparse"):
        ge.GradientBoostingRegressor().fit(np.eye(3), [0, 1, 2], X_val=X, y_val=[0, 1, 2])
    tree = ge.DecisionTreeRegressor()
    with pytest.raises(TypeError, match="y is sparse"):
        tree.fit(X, X)
    with pytest.raises(ValueError, match="Complex"):
        tree.fit(X * 1j, [0, 1, 2])
    X.indices[-1] = 3
    with pytest.raises(ValueError, match="outside its 3 columns"):
        tree.fit(X, [0, 1, 2])


@families
def test_a_matrix_on_the_gpu(cupy, kind):
    from cupyx.scipy.sparse import csr_matrix

    X, y = holey()
    host, weights = sparse.csr_array(X), np.arange(len(y)) % 3
    matrices = [csr_matrix(host).asformat(form) for form in ("csr", "csc", "coo")]
    parts = untidy(X)
    entries = tuple(map(cupy.asarray, (parts.data, parts.indices, parts.indptr)))
    matrices.append(csr_matrix(entries, shape=X.shape))
    expected = answers(small(kind).fit(X, y, weights), X)
    for matrix in matrices:
        model = small(kind).fit(matrix, cupy.asarray(y), cupy.asarray(weights))
        assert model.device_ == "cuda:0"
        assert_array_equal(answers(model, matrix).get(), expected)
    assert_array_equal(answers(small(kind, device="cuda").fit(host, y, weights), X), expected)
