"""The quadrature behind SHAP values."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import roots_legendre

from gpuensemble.inspection.quadrature import gauss_legendre


@pytest.mark.parametrize("n", [1, 2, 3, 8, 33, 600])
def test_points_and_weights(n):
    points, weights = gauss_legendre(n)
    assert_allclose(2 * points - 1, roots_legendre(n)[0], rtol=0, atol=1e-15)
    degrees = np.arange(2 * n)
    assert_allclose(weights @ points[:, None] ** degrees, 1 / (degrees + 1), rtol=1e-12)
