"""Ordinary XGBoost, LightGBM and scikit-learn scripts, run with only their import changed.

    python -m bench.compat [--only NAME...] [--rows N] [--seeds N]

Each script returns its test loss. The table gives ours over the original's, as the mean over the
seeds, which draw the rows, with its standard error; and how many times as fast the script runs.
"""

import argparse
import contextlib
import importlib
import io
import time
import warnings
from functools import partial

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn import metrics
from sklearn.model_selection import GridSearchCV, KFold, StratifiedKFold, train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeClassifier

from bench import tables

SCRIPTS = {}


def script(data):
    """Register a function of the library and of X, X_test, y, y_test, which `data` makes."""

    def register(function):
        SCRIPTS[function.__name__] = function, data
        return function

    return register


def halves(X, y, seed):
    return train_test_split(X, y, test_size=0.5, random_state=seed)


def synthetic(n, seed, n_classes=2, columns="normal"):
    X, y = tables.synthetic(2 * n, 30, n_classes, columns, seed)
    return halves(pd.DataFrame(X).add_prefix("x"), y, seed)


binary, quantities = synthetic, partial(synthetic, n_classes=0, columns="skewed")
classes = partial(synthetic, n_classes=5, columns="few-valued")


def rare(n, seed):
    X, y = tables.synthetic(2 * n, 30, 0, seed=seed)
    return halves(X, (y > np.quantile(y, 0.95)).astype(int), seed)


def counts(n, seed):
    X, y = tables.synthetic(2 * n, 20, 0, seed=seed)
    return halves(X, np.random.default_rng(seed).poisson(np.exp(0.5 * y / y.std())), seed)


def categories(n, seed):
    rng = np.random.default_rng(seed)
    X, y = tables.synthetic(2 * n, 10, 0, seed=seed)
    X = pd.DataFrame(X).add_prefix("x")
    for size in 3, 12, 60:
        codes = rng.integers(size, size=2 * n)
        X[f"kind{size}"] = pd.Categorical.from_codes(codes, [f"k{k}" for k in range(size)])
        y += 0.4 * rng.normal(size=size)[codes]
    return halves(X, y, seed)


def words(n, seed):
    rng = np.random.default_rng(seed)
    terms = (5000 ** rng.random(2 * n * 40)).astype(int) - 1
    X = sparse.csr_matrix((np.ones(len(terms), "f4"), (np.arange(len(terms)) // 40, terms)))
    score = X.sqrt() @ rng.normal(size=X.shape[1]) + rng.normal(size=2 * n)
    return halves(X, (score > np.median(score)).astype(int), seed)


def queries(n, seed):
    """Of 20 rows each."""
    n -= n % 20
    X, y = tables.synthetic(2 * n, 30, 0, seed=seed)
    y = np.digitize(y, np.quantile(y, [0.6, 0.85, 0.95]))
    return X[:n], X[n:], y[:n], y[n:]


def real(name, categorical=()):
    """Up to 2n rows of a real table. Its text is coded, and those columns are categories."""

    def data(n, seed):
        X, y = tables.real(name)
        X = pd.DataFrame(X).astype(dict.fromkeys(categorical, "category")).add_prefix("x")
        rows = np.random.default_rng(seed).permutation(len(y))[: 2 * n]
        return halves(X.iloc[rows], y[rows], seed)

    return data


def rmse(y, prediction):
    return metrics.root_mean_squared_error(y, prediction)


def ndcg_loss(y, score):
    return 1 - metrics.ndcg_score(2.0 ** y.reshape(-1, 20) - 1, score.reshape(-1, 20), k=10)


@script(binary)
def xgb_tutorial(xgb, X, X_test, y, y_test):
    model = xgb.XGBClassifier().fit(X, y)
    return metrics.log_loss(y_test, model.predict_proba(X_test))


@script(quantities)
def xgb_kaggle_folds(xgb, X, X_test, y, y_test):
    prediction = np.zeros(len(X_test))
    for kept, held in KFold(3, shuffle=True, random_state=42).split(X):
        model = xgb.XGBRegressor(
            n_estimators=300,
            learning_rate=0.1,
            max_depth=5,
            subsample=0.8,
            colsample_bytree=0.8,
            reg_alpha=0.1,
            gamma=0.05,
            tree_method="hist",
            early_stopping_rounds=30,
            random_state=42,
        )
        model.fit(X.iloc[kept], y[kept], eval_set=[(X.iloc[held], y[held])], verbose=100)
        print(model.best_iteration, model.best_score, model.feature_importances_.argmax())
        prediction += model.predict(X_test) / 3
    return rmse(y_test, prediction)


@script(rare)
def xgb_imbalanced(xgb, X, X_test, y, y_test):
    model = xgb.XGBClassifier(
        n_estimators=200,
        learning_rate=0.1,
        max_depth=4,
        max_delta_step=1,
        scale_pos_weight=(y == 0).sum() / (y == 1).sum(),
        eval_metric=["logloss", "auc"],
    )
    model.fit(X, y, eval_set=[(X, y), (X_test, y_test)], verbose=False)
    return model.evals_result()["validation_1"]["logloss"][-1]


@script(classes)
def xgb_native_multiclass(xgb, X, X_test, y, y_test):
    dtrain, dtest = xgb.DMatrix(X, label=y), xgb.DMatrix(X_test, label=y_test)
    params = {"objective": "multi:softprob", "num_class": 5, "eta": 0.2, "max_depth": 5}
    evals = [(dtrain, "train"), (dtest, "test")]
    bst = xgb.train(params, dtrain, 80, evals=evals, early_stopping_rounds=10, verbose_eval=20)
    p = bst.predict(dtest, iteration_range=(0, bst.best_iteration + 1))
    return metrics.log_loss(y_test, p)


@script(binary)
def xgb_native_cv(xgb, X, X_test, y, y_test):
    dtrain = xgb.DMatrix(X, label=y)
    params = {"objective": "binary:logistic", "max_depth": 4, "min_child_weight": 5, "lambda": 2}
    table = xgb.cv(params, dtrain, 150, nfold=3, stratified=True, early_stopping_rounds=10, seed=1)
    bst = xgb.train(params, dtrain, len(table))
    return metrics.log_loss(y_test, bst.predict(xgb.DMatrix(X_test)))


@script(categories)
def xgb_categories(xgb, X, X_test, y, y_test):
    model = xgb.XGBRegressor(enable_categorical=True, n_estimators=200, learning_rate=0.1)
    return rmse(y_test, model.fit(X, y).predict(X_test))


@script(words)
def xgb_sparse(xgb, X, X_test, y, y_test):
    model = xgb.XGBClassifier(n_estimators=100, max_depth=5).fit(X, y)
    return metrics.log_loss(y_test, model.predict_proba(X_test))


@script(counts)
def xgb_poisson_search(xgb, X, X_test, y, y_test):
    pipeline = make_pipeline(StandardScaler(), xgb.XGBRegressor(objective="count:poisson"))
    search = GridSearchCV(pipeline, {"xgbregressor__max_depth": [2, 4]}, cv=2).fit(X, y)
    return metrics.mean_poisson_deviance(y_test, search.predict(X_test))


@script(quantities)
def xgb_custom_objective(xgb, X, X_test, y, y_test):
    def log_cosh(prediction, dtrain):
        slope = np.tanh(prediction - dtrain.get_label())
        return slope, np.maximum(1 - slope**2, 0.3)

    bst = xgb.train({"eta": 0.2}, xgb.QuantileDMatrix(X, y), 100, obj=log_cosh)
    return metrics.mean_absolute_error(y_test, bst.inplace_predict(X_test))


@script(queries)
def xgb_ranking(xgb, X, X_test, y, y_test):
    ranker = xgb.XGBRanker(objective="rank:ndcg", learning_rate=0.1)
    return ndcg_loss(y_test, ranker.fit(X, y, qid=np.arange(len(y)) // 20).predict(X_test))


@script(binary)
def lgb_tutorial(lgb, X, X_test, y, y_test):
    model = lgb.LGBMClassifier(verbose=-1).fit(X, y)
    return metrics.log_loss(y_test, model.predict_proba(X_test))


@script(quantities)
def lgb_native_tutorial(lgb, X, X_test, y, y_test):
    train = lgb.Dataset(X, y)
    params = {
        "boosting_type": "gbdt",
        "objective": "regression",
        "metric": {"l2", "l1"},
        "num_leaves": 31,
        "learning_rate": 0.05,
        "feature_fraction": 0.9,
        "bagging_fraction": 0.8,
        "bagging_freq": 5,
        "verbose": -1,
    }
    valid = lgb.Dataset(X_test, y_test, reference=train)
    gbm = lgb.train(params, train, 300, valid_sets=valid, callbacks=[lgb.early_stopping(20)])
    return rmse(y_test, gbm.predict(X_test, num_iteration=gbm.best_iteration))


@script(binary)
def lgb_kaggle_folds(lgb, X, X_test, y, y_test):
    p = np.zeros(len(X_test))
    for kept, held in StratifiedKFold(3, shuffle=True, random_state=42).split(X, y):
        model = lgb.LGBMClassifier(
            n_estimators=300,
            num_leaves=40,
            max_depth=8,
            min_child_samples=50,
            subsample=0.8,
            colsample_bytree=0.7,
            reg_lambda=1.0,
            verbose=-1,
        )
        model.fit(
            X.iloc[kept],
            y[kept],
            eval_set=[(X.iloc[held], y[held])],
            eval_metric="auc",
            callbacks=[lgb.early_stopping(30), lgb.log_evaluation(100)],
        )
        print(model.best_score_["valid_0"]["auc"], model.feature_importances_.argmax())
        p += model.predict_proba(X_test, num_iteration=model.best_iteration_)[:, 1] / 3
    return metrics.log_loss(y_test, p)


@script(rare)
def lgb_imbalanced(lgb, X, X_test, y, y_test):
    model = lgb.LGBMClassifier(is_unbalance=True, learning_rate=0.05, verbose=-1).fit(X, y)
    return metrics.log_loss(y_test, model.predict_proba(X_test))


@script(classes)
def lgb_multiclass(lgb, X, X_test, y, y_test):
    names = np.array(list("abcde"))
    model = lgb.LGBMClassifier(n_estimators=60, class_weight="balanced", verbose=-1)
    return metrics.log_loss(names[y_test], model.fit(X, names[y]).predict_proba(X_test))


@script(counts)
def lgb_native_cv(lgb, X, X_test, y, y_test):
    params = {"objective": "tweedie", "tweedie_variance_power": 1.2, "lambda_l2": 5, "verbose": -1}
    stop = [lgb.early_stopping(10)]
    scores = lgb.cv(params, lgb.Dataset(X, y), 150, nfold=3, stratified=False, callbacks=stop)
    gbm = lgb.train(params, lgb.Dataset(X, y), len(scores["valid tweedie-mean"]))
    return metrics.mean_tweedie_deviance(y_test, gbm.predict(X_test), power=1.2)


@script(categories)
def lgb_categories(lgb, X, X_test, y, y_test):
    model = lgb.LGBMRegressor(objective="mae", n_estimators=200, verbose=-1)
    return metrics.mean_absolute_error(y_test, model.fit(X, y).predict(X_test))


@script(words)
def lgb_sparse(lgb, X, X_test, y, y_test):
    gbm = lgb.train({"objective": "binary", "verbose": -1}, lgb.Dataset(X, y))
    return metrics.log_loss(y_test, gbm.predict(X_test))


@script(queries)
def lgb_ranking(lgb, X, X_test, y, y_test):
    ranker = lgb.LGBMRanker(verbose=-1).fit(X, y, group=[20] * (len(y) // 20))
    return ndcg_loss(y_test, ranker.predict(X_test))


@script(real("flights"))
def skl_hist_tutorial(ensemble, X, X_test, y, y_test):
    model = ensemble.HistGradientBoostingClassifier(random_state=0).fit(X, y)
    return metrics.log_loss(y_test, model.predict_proba(X_test))


@script(real("diamonds", categorical=[1, 2, 3]))
def skl_hist_categories(ensemble, X, X_test, y, y_test):
    model = ensemble.HistGradientBoostingRegressor("gamma", max_iter=200, random_state=0)
    return metrics.mean_gamma_deviance(y_test, model.fit(X, y).predict(X_test))


@script(real("hotel_rates"))
def skl_hist_quantile(ensemble, X, X_test, y, y_test):
    model = ensemble.HistGradientBoostingRegressor("quantile", quantile=0.9, random_state=0)
    return metrics.mean_pinball_loss(y_test, model.fit(X, y).predict(X_test), alpha=0.9)


@script(real("credit_data"))
def skl_hist_early_stopping(ensemble, X, X_test, y, y_test):
    model = ensemble.HistGradientBoostingClassifier(
        learning_rate=0.05,
        max_iter=300,
        max_depth=4,
        l2_regularization=1.0,
        class_weight="balanced",
        early_stopping=True,
        scoring="neg_log_loss",
        random_state=0,
    ).fit(X, y)
    print(model.n_iter_, model.validation_score_[-1])
    return metrics.log_loss(y_test, model.predict_proba(X_test))


@script(real("hpc_data"))
def skl_hist_search(ensemble, X, X_test, y, y_test):
    model = ensemble.HistGradientBoostingClassifier(max_iter=40)
    search = GridSearchCV(model, {"max_leaf_nodes": [4, 16]}, cv=2, scoring="neg_log_loss")
    return metrics.log_loss(y_test, search.fit(X, y).predict_proba(X_test))


@script(real("cells"))
def skl_boosting_tutorial(ensemble, X, X_test, y, y_test):
    model = ensemble.GradientBoostingClassifier(random_state=0).fit(X, y)
    return metrics.log_loss(y_test, model.predict_proba(X_test))


@script(real("ames"))
def skl_boosting_stages(ensemble, X, X_test, y, y_test):
    X, X_test = X.fillna(-1), X_test.fillna(-1)
    model = ensemble.GradientBoostingRegressor(
        loss="huber", n_estimators=200, max_depth=4, min_samples_split=5, learning_rate=0.05
    ).fit(X, np.log(y))
    return min(rmse(np.log(y_test), p) for p in model.staged_predict(X_test))


@script(real("diamonds"))
def skl_boosting_stochastic(ensemble, X, X_test, y, y_test):
    model = ensemble.GradientBoostingRegressor(subsample=0.8, max_features="sqrt", max_depth=5)
    return rmse(y_test, model.set_params(random_state=0).fit(X, y).predict(X_test))


@script(real("hotel_rates"))
def skl_forest(ensemble, X, X_test, y, y_test):
    model = ensemble.RandomForestRegressor(random_state=0)
    return rmse(y_test, model.fit(X, y).predict(X_test))


@script(real("lending_club"))
def skl_adaboost(ensemble, X, X_test, y, y_test):
    model = ensemble.AdaBoostClassifier(DecisionTreeClassifier(max_depth=2), random_state=0)
    return metrics.log_loss(y_test, model.fit(X, y).predict_proba(X_test))


def run(name, prefix, data):
    """The script's loss and seconds, with the library from that package."""
    scikit_learn = "sklearn" if prefix else "sklearn.ensemble"
    modules = {"xgb": "xgboost", "lgb": "lightgbm", "skl": scikit_learn}
    library = importlib.import_module(prefix + modules[name[:3]])
    with warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()):
        warnings.simplefilter("default" if prefix else "ignore")
        began = time.perf_counter()
        return SCRIPTS[name][0](library, *data), time.perf_counter() - began


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", default=SCRIPTS, choices=SCRIPTS, metavar="NAME")
    parser.add_argument("--rows", type=int, default=50_000)
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    print("| Script | Loss over the original's | Speed-up |\n|---|---|---|")
    for name in options.only:
        run(name, "gpuensemble.", SCRIPTS[name][1](options.rows, 0))  # compiles the kernels
        ratios = []
        for seed in range(options.seeds):
            data = SCRIPTS[name][1](options.rows, seed)
            ratios.append(np.divide(run(name, "gpuensemble.", data), run(name, "", data)))
        losses, times = np.transpose(ratios)
        error = losses.std() / np.sqrt(max(len(losses) - 1, 1))
        speed = 1 / np.median(times)
        print(f"| `{name}` | {losses.mean():.3f} ± {error:.3f} | {speed:.1f} |", flush=True)


if __name__ == "__main__":
    main()
