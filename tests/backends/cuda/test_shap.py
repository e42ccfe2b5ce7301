"""The routes of the CUDA explainer that small models do not take."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse

import gpuensemble as ge
from gpuensemble.inspection import permutation_importance, shap_interaction_values, shap_values
from tests.support import table


def use_every_explainer(cupy):
    """Each specialisation of the kernels."""
    X, y = table(60, 8)
    for depth in (1, None):  # the scratch of deep trees is too large for shared memory
        model = ge.ExtraTreesRegressor(1, max_depth=depth, bootstrap=True, random_state=0).fit(X, y)
        for background in (None, X[1:2]):
            shap_values(model, cupy.asarray(X[:1]), background)
            shap_interaction_values(model, cupy.asarray(X[:1]), background)
    for out_of_bag in (False, True):
        permutation_importance(model, cupy.asarray(X), y, n_repeats=1, out_of_bag=out_of_bag)


@pytest.mark.parametrize("explain", [shap_values, shap_interaction_values])
@pytest.mark.parametrize("n_background", [0, 2])
def test_deep_trees_in_batches_with_global_scratch(cupy, simulated, explain, n_background):
    X, y = table(300, 8, missing=0.1)
    model = ge.ExtraTreesRegressor(4, random_state=0).fit(X, y)
    background = X[-n_background:] if n_background else None
    with simulated.device(memory_bytes=1 << 20), simulated.measure() as cost:
        result = explain(model, cupy.asarray(X[:70]), background)
    assert cost.launches["walk_blocks"] > 1
    assert_array_equal(result.values.get(), explain(model, X[:70], background).values)


def test_sparse_rows(cupy):
    from cupyx.scipy.sparse import csr_matrix

    X, y = table(100, 6)
    X[np.abs(X) < 0.7] = 0.0
    model = ge.RandomForestRegressor(2, max_depth=3, random_state=0).fit(X, y)
    expected = shap_values(model, X).values
    assert_array_equal(shap_values(model, csr_matrix(sparse.csr_array(X))).values.get(), expected)
