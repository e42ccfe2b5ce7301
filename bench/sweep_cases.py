"""The sweep's cases: a covering design over estimators, shapes, kinds of input and calls."""

from typing import NamedTuple

import numpy as np
import scipy.sparse

from bench import tables

LEAST_TEST_ROWS, MOST_TEST_ROWS = 5_000, 20_000


class Table(NamedTuple):
    n_rows: int
    n_columns: int
    n_classes: int = 2  # 0 for a quantity
    columns: str = "normal"
    form: str = "C32"  # C or F order and the bits of a float; pandas, polars, csr or csc


class Setup(NamedTuple):
    """One fitted model, and the calls timed on it: each a name, and after a colon its rows."""

    family: str
    table: Table
    settings: dict  # scikit-learn's names; see `sweep_libraries` for the rest
    calls: str


def boosting(table, rounds, depth, calls, **more):
    return Setup("boosting", table, {"n_estimators": rounds, "max_depth": depth, **more}, calls)


def ensemble(family, table, n_members, calls, **more):
    return Setup(family, table, {"n_estimators": n_members, **more}, calls)


SETUPS = {
    "boost-tiny": boosting(Table(200, 7, form="C64"), 150, 4, "fit predict:1 predict:200"),
    "boost-tiny-frame": boosting(Table(700, 13, 0, "levels", "pandas"), 120, 5, "fit predict:1"),
    "boost-polars": boosting(
        Table(30_000, 17, 3, form="polars"), 40, 5, "fit predict:1 predict:30000"
    ),
    "boost-10M": boosting(Table(10_000_000, 3, 0), 8, 5, "fit predict:10000000"),
    "boost-stumps": boosting(Table(150_000, 11, form="F64"), 200, 1, "fit predict:150000"),
    "boost-5000-columns": boosting(
        Table(1_500, 5_000, form="C64"), 10, 4, "fit predict:1 predict:1500"
    ),
    "boost-100-classes": boosting(
        Table(12_000, 19, 100, form="F32"), 6, 4, "fit predict:200 predict:12000"
    ),
    "boost-unlimited": boosting(Table(25_000, 9, 0), 10, None, "fit predict:25000 shap:1"),
    "boost-half-missing": boosting(
        Table(120_000, 37, 2, "half-missing"),
        60,
        7,
        "fit predict:1 predict:200 predict:120000 staged:20000 apply:20000 shap:1 shap:500",
    ),
    "boost-constant": boosting(
        Table(60_000, 90, 0, "constant", "pandas"), 50, 3, "fit predict:200"
    ),
    "boost-skewed": boosting(
        Table(40_000, 14, 0, "skewed", "C64"),
        80,
        5,
        "fit predict:1 interactions:100 background:100 permutation:3000 importances text",
    ),
    "boost-levels": boosting(Table(90_000, 12, 2, "levels", "pandas"), 50, 6, "fit predict:90000"),
    "boost-csr": boosting(
        Table(40_000, 1_500, 2, "sparse", "csr"), 30, 6, "fit predict:1 predict:40000"
    ),
    "boost-validated": boosting(Table(20_000, 23, 5), 60, 3, "fit", validated=True),
    "boost-sampled": boosting(
        Table(250_000, 45, 0, "few-valued"), 40, 9, "fit", subsample=0.5, colsample_bytree=0.5
    ),
    "boost-410-columns": boosting(Table(17_000, 410, 5), 6, 6, "fit predict:50 predict:17000"),
    "boost-narrow": boosting(
        Table(400_000, 5, form="F64"), 20, 10, "fit predict:60 predict:400000"
    ),
    "boost-dummies": boosting(
        Table(70_000, 180, 0, "dummies", "pandas"), 40, 6, "fit predict:70000"
    ),
    "tree": Setup(
        "DecisionTree", Table(60_000, 21, 4), {}, "fit predict:1 predict:60000 path:5000"
    ),
    "tree-tiny": Setup("DecisionTree", Table(200, 3, 0, form="C64"), {"max_depth": 3}, "fit text"),
    "forest-tiny": ensemble(
        "RandomForest", Table(200, 9, 3, form="pandas"), 100, "fit predict:200"
    ),
    "forest-tall": ensemble(
        "RandomForest", Table(1_000_000, 3, form="F32"), 4, "fit predict:1000000", max_depth=9
    ),
    "forest-deep": ensemble(
        "RandomForest",
        Table(15_000, 16, 0, "skewed", "C64"),
        20,
        "fit predict:1 apply:15000 quantiles:2000 shap:1 shap:20 background:20",
        max_features=0.3,
    ),
    "forest-out-of-bag": ensemble(
        "RandomForest",
        Table(25_000, 33, 2, "constant"),
        40,
        "fit predict:25000 permutation:2000",
        oob_score=True,
    ),
    "forest-100-classes": ensemble(
        "RandomForest", Table(8_000, 12, 100, "half-missing", "polars"), 16, "fit predict:8000"
    ),
    "forest-frame": ensemble(
        "RandomForest", Table(45_000, 57, 3, "skewed", "pandas"), 10, "fit predict:60 predict:45000"
    ),
    "forest-csc": ensemble("RandomForest", Table(8_000, 800, 2, "sparse", "csc"), 16, "fit"),
    "forest-variance": ensemble("RandomForest", Table(1_000, 6, 0), 30, "bias-variance:1000"),
    "extra-wide": ensemble(
        "ExtraTrees", Table(2_000, 3_000, 5, form="F64"), 30, "fit predict:2000"
    ),
    "extra-values": ensemble("ExtraTrees", Table(40_000, 8, 0, "few-valued"), 16, "fit"),
    "bagging": ensemble(
        "Bagging", Table(15_000, 25, 6), 12, "fit predict:15000", max_samples=0.5, max_features=0.5
    ),
    "bagging-values": ensemble("Bagging", Table(900, 5, 0, form="C64"), 50, "fit", oob_score=True),
    "adaboost": ensemble("AdaBoost", Table(9_000, 15, 3), 70, "fit predict:1 staged:9000"),
    "adaboost-values": ensemble(
        "AdaBoost", Table(6_000, 10, 0, form="F64"), 40, "fit predict:6000"
    ),
    "isolation": ensemble(
        "IsolationForest",
        Table(300_000, 6, 2, "outliers", "C64"),
        150,
        "fit predict:1 predict:50000",
    ),
    "stack": Setup("Stacking", Table(3_000, 18, 3), {}, "fit predict:1 predict:3000"),
    "stack-super-learner": Setup("Stacking", Table(12_000, 9, 0), {"final": "SuperLearner"}, "fit"),
    "stack-weighted": Setup(
        "Stacking", Table(500, 4, 0, form="pandas"), {"final": "FeatureWeighted"}, "fit"
    ),
    "stack-dynamic": Setup(
        "Stacking", Table(4_000, 10), {"final": "DynamicSelection"}, "predict:2000"
    ),
}


def arrays(table):
    """X, y, X_test and y_test, dense or CSR, before they take the table's form."""
    n_rows, n_columns, n_classes, columns, _ = table
    n_all = n_rows + min(max(n_rows, LEAST_TEST_ROWS), MOST_TEST_ROWS)
    rng = np.random.default_rng(1)
    if columns == "sparse":
        X = scipy.sparse.random(n_all, n_columns, 0.01, "csr", np.float32, rng)
        effects = rng.normal(size=n_columns) * (rng.random(n_columns) < 0.1)
        y = (X @ effects + rng.normal(0, 0.2, n_all) > 0).astype(np.int64)
    else:
        X, y = tables.synthetic(n_all, n_columns, n_classes, columns, seed=7)
    if columns == "half-missing":
        X[rng.random(X.shape, np.float32) < 0.5] = np.nan
    elif columns == "constant":
        X[:, ::2] = 3.0
    elif columns == "levels":  # every third column, which a frame holds as a category
        X[:, ::3] = np.clip(np.round(4 * X[:, ::3]), -10, 10) * 8 % 21
    elif columns == "dummies":  # of features with 20 categories each
        scores = X.reshape(n_all, -1, 20)
        X = (scores == scores.max(axis=2, keepdims=True)).reshape(X.shape).astype(np.float32)
    elif columns == "outliers":
        y = (rng.random(n_all) < 0.05).astype(np.int64)
        X[y == 1] *= 2
    if n_classes > 2:  # XGBoost refuses a class without rows
        absent = np.setdiff1d(np.arange(n_classes), y[:n_rows])
        y[: len(absent)] = absent
    return X[:n_rows], y[:n_rows], X[n_rows:], y[n_rows:]


def in_form(X, table):
    """The rows as the user would hold them."""
    if table.form in ("csr", "csc"):
        return X.asformat(table.form)
    if table.form not in ("pandas", "polars"):
        return np.array(X, f"float{table.form[1:]}", order=table.form[0])
    dtype = bool if table.columns == "dummies" else np.float64
    columns = {f"x{j}": X[:, j].astype(dtype) for j in range(X.shape[1])}
    if table.form == "polars":
        import polars

        return polars.DataFrame(columns)
    import pandas

    if table.columns == "levels":
        levels = [f"level {i}" for i in range(21)]
        for name in list(columns)[::3]:
            columns[name] = pandas.Categorical.from_codes(columns[name].astype(int), levels)
    return pandas.DataFrame(columns)
