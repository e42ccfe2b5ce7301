"""How time and peak memory grow with ten times the rows, columns, trees or classes.

Times are CPU seconds on one thread. Memory is the peak of what Python and NumPy allocate, which is
all there is: kernels allocate nothing. A growth is marked if it is over 1.5 times what is needed.
"""

import argparse
import time
import tracemalloc
from typing import NamedTuple

import gpuensemble as ge
from bench import tables
from gpuensemble.inspection import shap_values

FACTOR = 10
TOLERANCE = 1.5
# Smaller peaks are mostly buffers of a fixed size.
LEAST_BYTES = 1 << 20
SHAP_SHARE = 100  # one row in this many is explained


class Size(NamedTuple):
    rows: int = 20_000
    columns: int = 20
    trees: int = 10
    classes: int = 3


def booster(size):
    return ge.GradientBoostingClassifier(n_estimators=size.trees, random_state=0, n_jobs=1)


def of_trees(kind, **parameters):
    return lambda size: kind(n_estimators=size.trees, random_state=0, n_jobs=1, **parameters)


def stack(size):
    members = [("a", booster(size)), ("b", of_trees(ge.RandomForestClassifier, max_depth=6)(size))]
    return ge.StackingClassifier(members, ge.SuperLearnerClassifier(), cv=2)


FAMILIES = {
    "boosting": booster,
    "forest": of_trees(ge.RandomForestClassifier),
    "extra": of_trees(ge.ExtraTreesClassifier),
    "bagging": of_trees(ge.BaggingClassifier, max_samples=0.3),
    "adaboost": of_trees(ge.AdaBoostClassifier),
    "isolation": of_trees(ge.IsolationForest),
    "stacking": stack,
}
# Their trees grow until the leaves are pure, so ten times the rows make ten times the nodes, in
# trees that are a third deeper.
FULLY_GROWN = "forest", "extra", "bagging"
DEEPER = 4 / 3
LEAFIER = 2  # with ten times the classes, in these tables


def needed(family, work, axis):
    """The most by which the work grows. Data, model and answer grow by FACTOR at most."""
    if family in FULLY_GROWN and axis == "rows":
        return FACTOR * DEEPER * (FACTOR if work == "shap" else 1)
    if family in FULLY_GROWN and (work, axis) == ("shap", "classes"):
        return FACTOR * LEAFIER
    return FACTOR


def cost(call):
    seconds = []
    while len(seconds) < 2 or (sum(seconds) < 0.1 and len(seconds) < 20):
        start = time.process_time()
        call()
        seconds.append(time.process_time() - start)
        if seconds[-1] > 1:
            break
    tracemalloc.start()
    call()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return min(seconds), max(peak, LEAST_BYTES)


def costs(family, size):
    X, y = tables.synthetic(size.rows, size.columns, size.classes)
    model = FAMILIES[family](size)
    works = {"fit": lambda: model.fit(X, y), "predict": lambda: model.predict(X)}
    if family in ("boosting", "forest"):
        works["shap"] = lambda: shap_values(model, X[: size.rows // SHAP_SHARE])
    return {work: cost(call) for work, call in works.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", help=f"by default, all of {', '.join(FAMILIES)}")
    base = Size()
    print(f"From {base}: growth of time (needed) and of memory")
    for family in parser.parse_args().families or FAMILIES:
        costs(family, base)  # loads the kernels
        before = costs(family, base)
        for axis in Size._fields[: 3 if family == "isolation" else 4]:
            after = costs(family, base._replace(**{axis: getattr(base, axis) * FACTOR}))
            for work, (seconds, peak) in after.items():
                slower, larger = seconds / before[work][0], peak / before[work][1]
                most = needed(family, work, axis)
                is_over = slower > most * TOLERANCE or larger > FACTOR * TOLERANCE
                print(
                    f"  {family:10}{work:8}{axis:8}{seconds:8.3f} s{slower:6.1f}x ({most:3.0f}x)"
                    f"{peak / 1e6:8.0f} MB{larger:6.1f}x{'  OVER' if is_over else ''}",
                    flush=True,
                )


if __name__ == "__main__":
    main()
