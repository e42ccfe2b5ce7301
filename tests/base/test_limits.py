"""Past a limit of docs/limits.md comes a quick refusal, and absurd parameters do no harm.

The cases run in a process whose memory is capped. The huge inputs are views of a page that cannot
be read, so a refusal that came after a look at their values would crash that process.
"""

import json
import re
import sys

import pytest

from tests.backends.cpu.test_processes import run
from tests.support import FAMILIES

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's process controls")

NAMES = [kind.__name__ for kind in FAMILIES]
ENSEMBLES = [kind.__name__ for kind in FAMILIES if hasattr(kind(), "n_estimators")]
CLASSIFIERS = [f"{name}()" for name in NAMES if name.endswith("Classifier")]
STACK = "StackingClassifier([('member', small(RandomForestClassifier))]"
BOOSTER, FOREST = "GradientBoostingRegressor", "RandomForestClassifier"
ANY = [f"{name}()" for name in NAMES] + [f"{STACK})"]

REFUSED = {
    **{f"{model}.fit(tall, tall[:, 0])": "at most 1,073,741,824" for model in ANY},
    **{f"{model}.fit(coo_array(tall.shape), tall[:, 0])": "at most 1,073,741,824" for model in ANY},
    **{f"{model}.fit(wide, y[:12])": "limit is 2,147,483,647" for model in ANY},
    **{f"{model}.fit(coo_array(wide.shape), y[:12])": "limit is 2,147,483,647" for model in ANY},
    **{f"{model}.fit(X, X[:, 0])": "use a regressor" for model in [*CLASSIFIERS, f"{STACK})"]},
    **{f"{model}.fit(X, np.arange(len(X)))": "limit is 4,096" for model in CLASSIFIERS},
    **{f"{name}(n_estimators=10**12).fit(X, y)": "at most 2,147,483,647" for name in ENSEMBLES},
    **{f"{name}(max_bins=65_536).fit(X, y)": "from 2 to 65535" for name in NAMES},
    f"{FOREST}(max_samples=10**12).fit(X, y)": "at most 1,073,741,824",
    "RandomForestRegressor(max_samples=1e12).fit(X, y)": "at most 1,073,741,824",
    f"{BOOSTER}(interaction_cst='pairwise').fit(np.eye(257), y[:257])": "limit is 32,768",
    f"{STACK}, cv=10**9).fit(X, y)": "n_splits",
}
HARMLESS = [
    *(f"small({name}, n_jobs=10**6).fit(X, y).predict(X)" for name in ENSEMBLES),
    *(
        f"small({name}, {parameter}=10**{power}).fit(X[:200], y[:200]).predict(X[:200])"
        for name in (BOOSTER, FOREST)
        for parameter in ("max_depth", "max_leaf_nodes", "min_samples_leaf")
        for power in (9, 30)
    ),
    f"{BOOSTER}(n_estimators=10**12, early_stopping_rounds=1).fit(X[:200], y[:200])",
    f"{FOREST}(n_estimators=10**12, time_limit=0.01).fit(X[:200], y[:200])",
    "small(BaggingRegressor, estimator=Ridge(), n_jobs=10**6).fit(X, y).predict(X)",
    f"{STACK}, n_jobs=10**6).fit(X, y)",
    f"small({BOOSTER}, categorical_features=[0]).fit(np.arange(len(X))[:, None], y)",
]
SCRIPT = """
import json, mmap, resource
import joblib, numpy as np
from scipy.sparse import coo_array
from sklearn.linear_model import Ridge
from gpuensemble import *
from tests.support import FAMILIES, small, table

X, y = table(5000)
y = np.arange(len(X)) & 1
page = mmap.mmap(-1, mmap.PAGESIZE, prot=0)
tall, wide = (np.ndarray(shape, float, page, 0, (0, 0)) for shape in [(2**30 + 1, 2), (12, 2**31)])
pages = int(open("/proc/self/statm").read().split()[0])
resource.setrlimit(resource.RLIMIT_AS, (pages * resource.getpagesize() + (3 << 30),) * 2)
joblib.cpu_count = lambda: 1  # each thread takes some of the address space
outcomes = {}
for case in %r:
    try:
        with joblib.parallel_config("threading"):
            eval(case)
        outcomes[case] = "done"
    except Exception as error:
        outcomes[case] = f"{type(error).__name__}: {error}"
print(json.dumps(outcomes))
"""


@pytest.fixture(scope="module")
def outcomes():
    return json.loads(" ".join(run(SCRIPT % [*REFUSED, *HARMLESS], MALLOC_ARENA_MAX="2")))


@pytest.mark.parametrize("case", REFUSED)
def test_a_refusal_reads_no_value_and_names_the_limit(case, outcomes):
    assert re.match(f"ValueError: .*{REFUSED[case]}", outcomes[case]), outcomes[case]


@pytest.mark.parametrize("case", HARMLESS)
def test_an_absurd_parameter_is_harmless(case, outcomes):
    assert outcomes[case] == "done"
