"""Tables of queries, and LambdaMART and its metrics by their textbook definitions."""

import itertools

import numpy as np

from gpuensemble import GradientBoostingRanker

LOSSES = ["ndcg", "map", "pairwise"]


def queries(sizes, seed=0, noise=0.5):
    """X, relevances from 0 to 3 that follow its first two columns, and ids."""
    rng, ids = np.random.default_rng(seed), np.repeat(np.arange(len(sizes)), sizes)
    X = rng.normal(size=(len(ids), 4))
    utility = X[:, 0] + np.abs(X[:, 1]) + noise * rng.normal(size=len(ids))
    return X, np.digitize(utility, [1.0, 1.8, 2.6]).astype(float), ids


def ranker(**parameters):
    return GradientBoostingRanker(**{"n_estimators": 3, "random_state": 0} | parameters)


def dcg(y, k=None):
    return ((2.0**y - 1) / np.log2(np.arange(len(y)) + 2))[:k].sum()


def ndcg(y, k=None):
    return dcg(y, k) / dcg(np.sort(y)[::-1], k)


def average_precision(y, k=None):
    hits = y > 0
    precisions = hits * np.cumsum(hits) / np.arange(1, len(y) + 1)
    return precisions[:k].sum() / min(hits.sum(), k or len(y))


def reciprocal_rank(y, k=None):
    return max((y[:k] > 0) / np.arange(1, len(y) + 1)[:k])


def mean_over_orders(metric, y, scores, k):
    """Of one query, over every order that its scores allow."""
    orders = map(list, itertools.permutations(range(len(y))))
    values = (metric(y[o], k) for o in orders if (np.diff(scores[o]) <= 0).all())
    return np.mean(list(values)) if y.any() else 1.0


def lambdas(loss, y, scores, truncation):
    """The gradients and Hessians of one query whose scores differ, by swapping each pair."""
    order = np.argsort(-scores)
    y, scores = (y > 0 if loss == "map" else y)[order] * 1.0, scores[order]
    derivatives, total = np.zeros((2, len(y))), 0.0
    for i in range(min(truncation, len(y))):
        for j in np.flatnonzero(y[i:] != y[i]) + i:
            swapped, change = y.copy(), 1.0
            swapped[[i, j]] = y[[j, i]]
            if loss == "ndcg":
                change = (dcg(y) - dcg(swapped)) / dcg(np.sort(y)[::-1], truncation)
            if loss == "map":
                change = average_precision(y) - average_precision(swapped)
            better, worse = (i, j) if y[i] > y[j] else (j, i)
            lead = scores[better] - scores[worse]
            weight, wrong = abs(change) / (0.01 + abs(lead)), 1 / (1 + np.exp(lead))
            derivatives[0, [better, worse]] += [-weight * wrong, weight * wrong]
            derivatives[1, [better, worse]] += weight * wrong * (1 - wrong)
            total += 2 * weight * wrong
    return derivatives[:, np.argsort(order)] * (np.log2(1 + total) / total if total else 0.0)
