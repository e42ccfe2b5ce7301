"""SHAP values and permutation importance beside their peers: python -m bench.inspection [cases]"""

import argparse
import pickle
import time
from functools import partial

import sklearn.inspection

import gpuensemble
from bench import boosters, tables
from bench.measure import best_time, report
from gpuensemble import inspection

N_COLUMNS = 28
ROUNDS = 100
# A peer that would take minutes explains this many of the rows, and its time is scaled up.
XGBOOST_CPU_ROWS = 4_000
TREE_EXPLAINER_ROWS = 16


def load(n_training, n_test, n_classes, device):
    X, y = tables.synthetic(n_training + n_test, N_COLUMNS, n_classes)
    parts = X[:n_training], y[:n_training], X[n_training:], y[n_training:]
    if device == "cpu":
        return parts
    import cupy

    return tuple(map(cupy.asarray, parts))


def once(call):
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def first_call(model, X):
    """Seconds for a model that has not been explained before."""
    return once(partial(inspection.shap_values, pickle.loads(pickle.dumps(model)), X))


def shap_of_boosters(depth, device):
    import xgboost

    X, y, X_test, _ = load(200_000, 100_000, 2, device)
    ours, peer = (
        boosters.make(name, 2, ROUNDS, depth, device).fit(X, y)
        for name in ("gpuensemble", "xgboost")
    )
    n_leaves = [len(inspection.tree_table(ours, tree).left) // 2 + 1 for tree in range(ROUNDS)]
    peer_leaves = sum(tree.count("leaf=") for tree in peer.get_booster().get_dump())
    print(f"{ROUNDS} trees of depth {depth}: {sum(n_leaves):,} leaves, XGBoost {peer_leaves:,}")

    def contributions(rows):
        return peer.get_booster().predict(xgboost.DMatrix(rows), pred_contribs=True)

    for n_rows in (1_000, 100_000):
        rows = X_test[:n_rows]
        some = rows[:XGBOOST_CPU_ROWS] if device == "cpu" else rows
        seconds = best_time(partial(inspection.shap_values, ours, rows), device, budget=1.0)
        peer_seconds = best_time(partial(contributions, some), device, 1.0) * n_rows / len(some)
        scaled = f", scaled up from {len(some):,} rows" if len(some) < n_rows else ""
        first = f" ({first_call(ours, rows):.4f} s the first time)" if n_rows == 1_000 else ""
        print(f"  {n_rows:,} rows: {seconds:.4f} s{first}; XGBoost {peer_seconds:.4f} s{scaled}")
        report("against pred_contribs", peer_seconds / seconds, at_least=10)


def as_shap_model(forest):
    """The very same trees, for `shap.TreeExplainer`."""
    return {
        "trees": [
            {
                "children_left": tree.children_left,
                "children_right": tree.children_right,
                "children_default": tree.children_left,
                "features": tree.feature,
                "thresholds": tree.threshold,
                "values": tree.value[:, 0] / len(forest.estimators_),
                "node_sample_weight": tree.weighted_n_node_samples * 1.0,
            }
            for tree in (member.tree_ for member in forest.estimators_)
        ]
    }


def shap_of_forest(device):
    import shap

    X, y, rows, _ = load(20_000, 1_000, 0, device)
    forest = gpuensemble.RandomForestRegressor(20, max_features=1 / 3, random_state=0).fit(X, y)
    depth = max(tree.get_depth() for tree in forest.estimators_)
    n_leaves = sum(tree.get_n_leaves() for tree in forest.estimators_)
    print(f"20 full trees of depth up to {depth}: {n_leaves:,} leaves")
    seconds = best_time(partial(inspection.shap_values, forest, rows), device, budget=1.0)
    some = rows[:TREE_EXPLAINER_ROWS] if device == "cpu" else rows[:TREE_EXPLAINER_ROWS].get()
    explainer = shap.TreeExplainer(as_shap_model(forest))
    peer_seconds = once(partial(explainer.shap_values, some)) * len(rows) / len(some)
    print(
        f"  {len(rows):,} rows: {seconds:.3f} s ({first_call(forest, rows):.3f} s the first time); "
        f"shap {peer_seconds:.1f} s, scaled up from {len(some)} rows"
    )
    report("against TreeExplainer", peer_seconds / seconds, at_least=10)


def permutation(make, n_classes, device):
    X, y, X_test, y_test = load(50_000, 20_000, n_classes, device)
    model = make().fit(X, y)
    print(f"{model}, 5 repeats of {N_COLUMNS} columns")
    for n_rows in (2_000, 20_000):
        rows = X_test[:n_rows], y_test[:n_rows]
        on_host = rows if device == "cpu" else [part.get() for part in rows]
        ours = partial(inspection.permutation_importance, model, *rows, random_state=0)
        peer = partial(sklearn.inspection.permutation_importance, model, *on_host, random_state=0)
        seconds, peer_seconds = (best_time(call, device, budget=1.0) for call in (ours, peer))
        print(f"  {n_rows:,} rows: {seconds:.3f} s; scikit-learn {peer_seconds:.3f} s")
        report("against scikit-learn's function", peer_seconds / seconds, at_least=3)


CASES = {
    "depth-6": partial(shap_of_boosters, 6),
    "depth-8": partial(shap_of_boosters, 8),
    "forest": shap_of_forest,
    "permutation-booster": partial(permutation, partial(boosters.ours, 2, ROUNDS, 6, "auto"), 2),
    "permutation-regression": partial(permutation, partial(boosters.ours, 0, ROUNDS, 8, "auto"), 0),
    "permutation-forest": partial(
        permutation, partial(gpuensemble.RandomForestClassifier, 50, random_state=0), 2
    ),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"by default, all of {', '.join(CASES)}")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    args = parser.parse_args()
    if unknown := set(args.cases) - set(CASES):
        parser.error(f"unknown cases {sorted(unknown)}; choose from {list(CASES)}")
    for name in args.cases or CASES:
        print(f"\n{name}: ", end="")
        CASES[name](args.device)


if __name__ == "__main__":
    main()
