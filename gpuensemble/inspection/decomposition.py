"""Ueda and Nakano's split of an ensemble's squared error into bias, variance and covariance."""

import numpy as np
from scipy.sparse import issparse
from sklearn.base import is_classifier, is_regressor

from gpuensemble.aliases import ArrayLike, EstimatorLike, Seed, TableLike
from gpuensemble.backends import backend_of
from gpuensemble.base import parameters as valid
from gpuensemble.base import prediction
from gpuensemble.base.averaging import zero_scores
from gpuensemble.base.foreign import seeded_clone
from gpuensemble.base.parameters import check_argument
from gpuensemble.data.arrays import as_array, as_finite, as_vector, target_columns
from gpuensemble.data.frames import is_frame
from gpuensemble.data.labels import positions_among, read_labels
from gpuensemble.data.matrix import take_rows
from gpuensemble.forest.bag import BaseBagging
from gpuensemble.inspection.results import BiasVariance, on_host
from gpuensemble.tree.sampling import RowSample, RowSampler


def bias_variance(
    model: EstimatorLike,
    X: TableLike,
    y: ArrayLike,
    X_test: TableLike,
    y_test: ArrayLike,
    *,
    n_repeats: int = 10,
    random_state: Seed = None,
) -> BiasVariance:
    """Split a model's squared error on test rows, by fitting it to bootstrap samples of X and y.

    A classifier's error is the Brier score: that of the second class if there are two, else the sum
    over the classes. A regressor's errors are summed over its targets. The terms of the members are
    given for forests and bagging.

    Parameters
    ----------
    model : estimator
        A regressor, or a classifier with `predict_proba`. It is cloned, with a seed for each copy.
    X : array-like, data frame or sparse matrix of shape (n_samples, n_features)
        The rows to sample from.
    y : array-like of shape (n_samples,) or (n_samples, n_outputs)
        Their targets.
    X_test : like X
        The rows on which the error is measured.
    y_test : like y
        Their targets.
    n_repeats : int, default=10
        The number of samples, and so of fits. Samples keep the size of each class.
    random_state : int, RandomState, Generator or None, default=None
        Seeds the samples and the copies.

    Returns
    -------
    terms : BiasVariance
        The error and its parts.

    Examples
    --------
    >>> bias_variance(RandomForestRegressor(), X, y, X_test, y_test).variance  # doctest: +SKIP
    """
    check_argument("n_repeats", n_repeats, valid.integer(2))
    check_argument("random_state", random_state, valid.RANDOM_STATE)
    is_estimator = hasattr(model, "__sklearn_tags__") and not isinstance(model, type)
    has_classes = is_estimator and is_classifier(model) and hasattr(model, "predict_proba")
    if not has_classes and not (is_estimator and is_regressor(model)):
        raise TypeError(f"model must be a regressor or have predict_proba; got {model!r}.")
    X, y, X_test = _as_table(X, "X"), _as_table(y, "y"), _as_table(X_test, "X_test")
    n_rows, seed, host = X.shape[0], valid.draw_seed(random_state), backend_of(np.empty(0), 1)
    if y.shape[0] != n_rows:
        raise ValueError(f"y has {y.shape[0]:,} rows, but X has {n_rows:,}.")
    sample = RowSample(seed, n_rows, n_rows, replace=True)
    if has_classes:
        classes, indices = read_labels(on_host(as_vector(y, "y", n_rows)), "y", n_rows, None, host)
        sample = sample.by_class(indices, balanced=False, n_draws=None)
        truth = _one_hot(classes, on_host(as_vector(y_test, "y_test", X_test.shape[0])))
    else:
        columns = target_columns(y_test)
        truth = np.stack([as_finite(c, "y_test", X_test.shape[0], host) for c in columns], axis=1)

    errors, spreads = [], []
    for repeat in range(n_repeats):
        (rows,) = RowSampler(host, sample).rows(range(repeat, repeat + 1))
        fitted = seeded_clone(model, seed, repeat).fit(_take(X, rows), _take(y, rows))
        predicted = fitted.predict_proba(X_test) if has_classes else fitted.predict(X_test)
        predicted = on_host(predicted).reshape(len(truth), -1)
        if predicted.shape != truth.shape:
            raise ValueError(
                f"y_test has {truth.shape[1]} outputs, but the model predicts {predicted.shape[1]}."
            )
        errors.append((predicted - truth)[:, int(has_classes and len(classes) == 2) :])
        if isinstance(fitted, BaseBagging):
            spreads.append(_spread_of_members(fitted, X_test))

    error = float(np.square(errors).sum(axis=2).mean())
    variance = float(np.var(errors, axis=0, ddof=1).sum(axis=1).mean())
    if not spreads or (n_members := len(fitted.estimators_)) == 1:
        return BiasVariance(error, error - variance, variance)
    spread = float(np.mean(spreads))
    member_variance, covariance = variance + spread, variance - spread / (n_members - 1)
    correlation = covariance / member_variance if member_variance else np.nan
    return BiasVariance(
        error, error - variance, variance, n_members, member_variance, covariance, correlation
    )


def _as_table(x: TableLike, name: str) -> TableLike:
    return x if is_frame(x) else x.tocsr() if issparse(x) else as_array(x, name)


def _take(x: TableLike, rows: np.ndarray) -> TableLike:
    backend = backend_of(rows if is_frame(x) or issparse(x) else x)
    with backend.active():
        return take_rows(backend, x, backend.from_host(rows))


def _one_hot(classes: np.ndarray, labels: np.ndarray) -> np.ndarray:
    positions = positions_among(labels, classes)
    if (positions < 0).any():
        raise ValueError(f"y_test has the label {labels[positions < 0].item(0)!r}, which y lacks.")
    return np.eye(len(classes))[positions]


def _spread_of_members(model: EstimatorLike, X: TableLike) -> float:
    """The members' mean squared distance from their mean."""
    (backend, X), members = prediction.prepare(model, X), model.state_[0]
    total, n_members = 0.0, len(members)
    with backend.active():
        mean = prediction.scores(model, backend, X)
        for member in range(n_members):
            scores = zero_scores(backend, *mean.shape)
            members.add(backend, X, scores, member, member + 1)
            total += float(np.square(backend.to_host(scores - mean)).sum())
    return total / (n_members * mean.shape[1])
