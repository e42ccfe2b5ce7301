"""Every split and leaf value against brute force in float64, on the raw values."""

import numpy as np
import pytest
import scipy.special

from tests.support import booster, table


def derivatives(raw, y, n_classes):
    if n_classes == 0:
        return raw - y[:, None], np.ones_like(raw)
    if n_classes == 2:
        p = scipy.special.expit(raw)
        return p - y[:, None], p * (1 - p)
    p = scipy.special.softmax(raw, axis=1)
    return p - np.eye(n_classes)[y], 2 * p * (1 - p)


def start(y, weights, n_classes):
    if n_classes == 0:
        return np.average(y, weights=weights, keepdims=True)
    logs = np.log(np.bincount(y, weights) / weights.sum())
    return np.diff(logs) if n_classes == 2 else logs


class Checker:
    def __init__(self, model, X, gradient, hessian):
        self.model, self.X, self.gradient, self.hessian = model, X, gradient, hessian

    def sums(self, rows):
        total = self.gradient[rows].sum()
        shrunk = np.sign(total) * max(abs(total) - self.model.reg_alpha, 0)
        return shrunk, self.hessian[rows].sum() + self.model.reg_lambda

    def gain(self, rows, left):
        sides = rows[left], rows[~left]
        if any(len(s) == 0 or self.hessian[s].sum() < self.model.min_child_weight for s in sides):
            return -np.inf
        scores = [g * g / h for g, h in map(self.sums, (*sides, rows))]
        return scores[0] + scores[1] - scores[2]

    def best_gain(self, rows):
        return max(
            self.gain(rows, (column <= value) | (np.isnan(column) & missing_left))
            for column in self.X[rows].T
            for value in np.unique(column)
            for missing_left in (False, True)
        )

    def check(self, root, node, rows, depth, raw):
        """Check a subtree, and add the reference's leaf values to `raw`."""
        nodes, at = self.model._trees.nodes, root + node
        best = self.best_gain(rows) if depth < self.model.max_depth else -np.inf
        if nodes.feature[at] < 0:
            assert best <= self.model.gamma + 1e-5
            gradient, hessian = self.sums(rows)
            value = -self.model.learning_rate * gradient / hessian
            assert nodes.value[nodes.left[at], 0] == pytest.approx(value, rel=1e-5, abs=1e-6)
            raw[rows] += value
            return
        column = self.X[rows, nodes.feature[at]]
        left = np.where(np.isnan(column), nodes.missing_left[at], column <= nodes.threshold[at])
        assert self.gain(rows, left) == pytest.approx(best, rel=1e-5, abs=1e-6)
        assert best >= self.model.gamma
        self.check(root, nodes.left[at], rows[left], depth + 1, raw)
        self.check(root, nodes.left[at] + 1, rows[~left], depth + 1, raw)


@pytest.mark.parametrize("n_classes", [0, 2, 3])
@pytest.mark.parametrize(
    "penalties",
    [
        {"reg_lambda": 0.0, "min_child_weight": 0.0},
        {"reg_lambda": 3.0, "reg_alpha": 0.4, "gamma": 0.7, "min_child_weight": 2.5},
    ],
)
def test_trees_are_the_best_ones(place, n_classes, penalties):
    X, y = table(120, 4, n_classes, missing=0.1)
    weights = np.random.default_rng(1).uniform(0.5, 3, len(y))
    model = booster(n_classes, learning_rate=0.4, n_estimators=2, **penalties)
    model.fit(place.put(X), place.put(y), place.put(weights))
    raw = np.tile(start(y, weights, n_classes), (len(y), 1))
    for tree, root in enumerate(model._trees.nodes.start[:-1]):
        output = tree % raw.shape[1]
        if output == 0:
            gradient, hessian = (d * weights[:, None] for d in derivatives(raw, y, n_classes))
        checker = Checker(model, X, gradient[:, output], hessian[:, output])
        checker.check(root, 0, np.arange(len(y)), 0, raw[:, output])
    predicted = getattr(model, "decision_function", model.predict)(place.put(X))
    np.testing.assert_allclose(place.get(predicted), raw.squeeze(), rtol=1e-4, atol=1e-5)
