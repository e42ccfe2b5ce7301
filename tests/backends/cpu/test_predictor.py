"""The CPU's ways to predict agree, whatever calls came before."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.support import booster, table


@pytest.mark.parametrize("max_depth", [4, 10, 16])
def test_batches_that_reuse_buffers_get_what_single_rows_get(max_depth):
    X, y = table(3000, 4, missing=0.1)
    model = booster(n_estimators=70, max_depth=max_depth, min_child_weight=0).fit(X, y)
    expected = np.concatenate([model.predict(row[None]) for row in X[:1200]])
    leaves = model.apply(X)

    def check(n_rows):
        rows = slice(n_rows, 3 * n_rows, 2)
        assert_array_equal(model.predict(X[rows]), expected[rows])
        assert_array_equal(model.predict(X[:n_rows]), expected[:n_rows])
        assert_array_equal(model.apply(X[rows]), leaves[rows])

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(check, [30, 400, 25, 257, 256, 100] * 3))
    assert_array_equal(model.predict(X[:1200]), expected)
