"""The members that an automatic ensemble tries, in order.

The order follows that in which they lowered the test loss most for their time, when added one by
one on the tables that `bench/public_tables.py` lists as tuned on. The first two networks are moved
forward, so that a short fit has every kind of model. The last five only add variety to a long one.
"""

from typing import Any, NamedTuple


class Entry(NamedTuple):
    """The first arguments of a `Member`."""

    kind: str
    settings: dict[str, Any]
    n_derived: int | None


def _mlp(n_derived: int, epochs: int, steps: tuple[int, int], **settings: Any) -> Entry:
    schedule = {"epochs": epochs, "least_steps": steps[0], "most_steps": steps[1]}
    return Entry("mlp", schedule | settings, n_derived)


_PLAIN = {"n_ramps": 0, "dropout": 0.0}
PORTFOLIO = {
    "booster": Entry("booster", {}, None),
    "booster_derived": Entry("booster", {}, 10),
    "kernel_ridge": Entry("linear", {"n_components": 400, "frequency": 1.0, "n_ramps": 4}, 6),
    "mlp": _mlp(6, 30, (400, 1_500)),
    "extra_trees": Entry("extra_trees", {"n_estimators": 60, "max_features": 0.6}, 10),
    "booster_shallow": Entry("booster", {"deeper": -2, "colsample_bynode": 0.4}, 20),
    "linear": Entry("linear", {}, 0),
    "mlp_smooth": _mlp(0, 100, (1_200, 4_500), activation="silu", decay=0.05, **_PLAIN),
    "booster_leafwise": Entry(
        "booster",
        {"max_leaf_nodes": 12, "min_samples_leaf": 15, "colsample_bytree": 0.6},
        0,
    ),
    "booster_slow": Entry("booster", {"slower": 3.0}, 14),
    "mlp_deep": _mlp(0, 60, (600, 3_000), hidden=(128, 128, 64), **_PLAIN),
    "random_forest": Entry(
        "random_forest", {"n_estimators": 60, "max_features": 0.33, "min_samples_leaf": 3}, 0
    ),
    "booster_deep": Entry(
        "booster", {"deeper": 2, "colsample_bynode": 0.25, "linear_start": 0.0}, 5
    ),
    "mlp_wide": _mlp(10, 40, (400, 8_000), hidden=(256, 128), n_ramps=12, learning_rate=0.01),
}
# The names under which `eval_metric` asks for a median, which some boosters then predict.
ABSOLUTE_ERRORS = "mae", "neg_mean_absolute_error", "mean_absolute_error"


def choose_entries(n_members: int | None, is_sparse: bool, metric: str) -> dict[str, Entry]:
    """A sparse matrix gets only boosters. One full tree on it can take longer than the limit."""
    entries: dict[str, Entry] = {}
    for name, entry in PORTFOLIO.items():
        if entry.kind == "booster" and entries and metric in ABSOLUTE_ERRORS:
            entry = entry._replace(settings=entry.settings | {"loss": "absolute_error"})
        if not is_sparse:
            entries[name] = entry
        elif entry.kind == "booster" and name != "booster_derived":
            entries[name] = entry._replace(n_derived=None)
    return dict(list(entries.items())[:n_members])
