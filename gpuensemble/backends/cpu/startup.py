"""The CPU backend of a new installation, whose small jobs do not wait for the compiler.

They run on the portable backend, which gives the same bits. Each kind of work has an `Allowance`
for that. Its kernels are compiled once the allowance is spent or a larger job comes, and from then
on they do all its jobs, in this process and in later ones.
"""

import time
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from gpuensemble.backends.cpu.allowance import Allowance, allowance
from gpuensemble.backends.cpu.backend import CpuBackend
from gpuensemble.backends.portable.backend import PortableBackend
from gpuensemble.backends.protocol.backend import Backend, BinnedMatrix, Clipping
from gpuensemble.backends.protocol.boosting import GrownTree, Objective, TreeParameters
from gpuensemble.backends.protocol.forest import (
    Bins,
    BootstrapSampler,
    ForestPlan,
    RowStatistics,
    TreeBatch,
)
from gpuensemble.backends.protocol.matrices import Cuts, Edges, Matrix
from gpuensemble.backends.protocol.predict import Nodes
from gpuensemble.backends.protocol.shap import Explainer, ShapProblem
from gpuensemble.backends.protocol.shards import Shard
from gpuensemble.backends.rules.splits import LAST_BIN

# The allowances, in seconds: about a third of what compiling takes.
SECONDS = {"boosting": 3.0, "forest": 2.0, "shap": 1.0, "predict": 0.5, "arrays": 0.5}
# A fit that overdraws its allowance by this many seconds moves to the kernels in midstream.
GRACE = 1.5

# The largest jobs that count as small. Each takes a second or two at most.
MOST_CELLS = 20_000
MOST_COLUMNS = 200
MOST_BOOSTED_CELLS = 25_000  # over a round's trees, each of which costs as much as TREE_CELLS more
TREE_CELLS = 2_000
MOST_FOREST_CELLS = 2_000_000  # searched in a level of all trees, times their statistics
MOST_PATHS = 500_000  # of a row through a tree
MOST_SHAP_SPLITS = 20_000
MOST_SHAP_ROWS = 1_024


class _OnHost(PortableBackend):
    def from_host(self, x: np.ndarray) -> np.ndarray:
        return x

    def to_host(self, x: np.ndarray) -> np.ndarray:
        return x


PORTABLE = _OnHost(np, "cpu")


class Uncompiled:
    """Stands for a portable object, and charges the time of its methods to an allowance."""

    def __init__(self, target: Any, account: Allowance) -> None:
        self.target, self.account = target, account

    def __getattr__(self, name: str) -> Callable[..., Any]:
        method = getattr(self.target, name)

        def timed(*arguments: Any) -> Any:
            start = time.thread_time()
            with np.errstate(all="ignore"):  # as in the kernels
                result = method(*arguments)
            self.account.charge(time.thread_time() - start)
            return result

        return timed


def _allowed(kind: str, is_small: bool, variant: str = "", grace: float = 0.0) -> Allowance | None:
    """The allowance on which to do a job, or None if it is for the kernels."""
    account = allowance(kind + variant, SECONDS[kind])
    if not is_small:
        account.give_up()
    return account if account.seconds_left > -grace else None


def _is_small(X: Any) -> bool:
    return isinstance(X, np.ndarray) and X.size <= MOST_CELLS and X.shape[1] <= MOST_COLUMNS


class Unbinned(NamedTuple):
    """Stands for codes, whose layout depends on who will grow the trees."""

    X: Matrix
    edges: Edges


class StartingBackend(CpuBackend):
    # A fit that has begun on the allowance may make further workspaces within the grace.
    _grace = 0.0

    def _for_arrays(self, is_small: bool) -> Any:
        account = _allowed("arrays", is_small)
        return super() if account is None else Uncompiled(PORTABLE, account)

    def map(self, rule: Callable[[Any], Any], x: np.ndarray) -> np.ndarray:
        return self._for_arrays(x.size <= MOST_PATHS).map(rule, x)

    def complements(self, rule: Callable[[Any], Any], raw: np.ndarray) -> np.ndarray:
        return self._for_arrays(raw.size <= MOST_PATHS).complements(rule, raw)

    def softmax(self, raw: np.ndarray) -> np.ndarray:
        return self._for_arrays(raw.size <= MOST_PATHS).softmax(raw)

    def find_cuts(self, X: Matrix, weights: np.ndarray | None, n_bins: int) -> Cuts:
        return self._for_arrays(_is_small(X)).find_cuts(X, weights, n_bins)

    def group_sums(self, groups: np.ndarray, amounts: np.ndarray, n_groups: int) -> np.ndarray:
        return self._for_arrays(groups.size <= MOST_CELLS).group_sums(groups, amounts, n_groups)

    def clipped_sums(
        self, groups: np.ndarray, values: np.ndarray, clipping: Clipping
    ) -> np.ndarray:
        return self._for_arrays(groups.size <= MOST_CELLS).clipped_sums(groups, values, clipping)

    def group_quantiles(
        self,
        groups: np.ndarray,
        values: np.ndarray,
        weights: np.ndarray | None,
        n_groups: int,
        level: float,
    ) -> np.ndarray:
        backend = self._for_arrays(groups.size <= MOST_CELLS)
        return backend.group_quantiles(groups, values, weights, n_groups, level)

    def count_draws(self, sampler: BootstrapSampler, keys: np.ndarray) -> np.ndarray:
        n_draws = max(sampler.n_rows, int(sampler.strata[:, 2].sum()), TREE_CELLS) * len(keys)
        return self._for_arrays(n_draws <= MOST_PATHS).count_draws(sampler, keys)

    def encode(self, X: Matrix, edges: Edges) -> BinnedMatrix:
        if _is_small(X) and _allowed("boosting", True, grace=self._grace):
            return Unbinned(X, edges)
        return super().encode(X, edges)

    def boosting_workspace(
        self,
        codes: BinnedMatrix,
        raw: np.ndarray,
        objective: Objective,
        params: TreeParameters,
        validation: tuple[BinnedMatrix, np.ndarray] | None,
        shard: Shard | None = None,
    ) -> Any:
        def on(backend: Any) -> Any:
            def binned(rows: BinnedMatrix) -> BinnedMatrix:
                return backend.encode(*rows) if isinstance(rows, Unbinned) else rows

            scored = None if validation is None else (binned(validation[0]), validation[1])
            return backend.boosting_workspace(binned(codes), raw, objective, params, scored, shard)

        is_small = (
            isinstance(codes, Unbinned)
            and (validation is None or isinstance(validation[0], Unbinned))
            and shard is None
            and (raw.shape[1] * params.n_tree_columns + TREE_CELLS) * len(raw) <= MOST_BOOSTED_CELLS
        )
        kernels = super()
        if (account := _allowed("boosting", is_small, grace=self._grace)) is None:
            return on(kernels)
        self._grace = GRACE
        return StartingBoosting(on(PORTABLE), account, lambda: on(kernels))

    def forest_workspace(self, X: Any, bins: Bins, plan: ForestPlan) -> Any:
        # A random cut is placed node by node, in Python.
        cost = (3 + plan.n_channels) * (3 if plan.is_random else 1)
        n_cells = X.shape[0] * plan.n_node_columns * plan.n_trees * cost
        # The kernels are compiled anew for each criterion and each width of code.
        is_wide = np.diff(bins.start).max() >= LAST_BIN
        variant = f"-{plan.criterion.term.__name__}-{16 if is_wide else 8}"
        account = _allowed("forest", _is_small(X) and n_cells <= MOST_FOREST_CELLS, variant)
        compiled = super().forest_workspace
        if account is None:
            return compiled(X, bins, plan)
        portable = PORTABLE.forest_workspace(X, bins, plan)
        return StartingForest(portable, account, lambda: compiled(X, bins, plan))

    def predictor(self, nodes: Nodes) -> Any:
        compiled = super().predictor
        return StartingPredictor(nodes, compiled) if _allowed("predict", True) else compiled(nodes)

    def explainer(self) -> Any:
        return StartingExplainer(super().explainer())


class StartingWorkspace:
    """A portable workspace that can make way for a compiled one."""

    def __init__(self, portable: Any, account: Allowance, compiled: Callable[[], Any]) -> None:
        self.current: Any = Uncompiled(portable, account)
        self.account, self.compiled = account, compiled

    def __getattr__(self, name: str) -> Any:
        return getattr(self.current, name)

    @property
    def is_overdue(self) -> bool:
        return isinstance(self.current, Uncompiled) and self.account.seconds_left < -GRACE


class StartingBoosting(StartingWorkspace):
    """Between rounds, all that a workspace has of its own is what it has logged."""

    def __init__(self, portable: Any, account: Allowance, compiled: Callable[[], Any]) -> None:
        super().__init__(portable, account, compiled)
        self.first_trees: list[GrownTree] = []
        self.first_losses: list[int] = []

    def take_gradients(self) -> None:
        if self.is_overdue:
            self.first_trees, self.first_losses = self.trees(), self.losses()
            self.current = self.compiled()
        self.current.take_gradients()

    def trees(self) -> list[GrownTree]:
        return [*self.first_trees, *self.current.trees()]

    def losses(self) -> list[int]:
        return [*self.first_losses, *self.current.losses()]


class StartingForest(StartingWorkspace):
    """Only AdaBoost plants more trees than its plan has told of, and it takes them one by one."""

    @cached_property
    def batch_size(self) -> int:
        return self.current.target.batch_size

    def init_root(self, rows: RowStatistics, trees: TreeBatch) -> None:
        if self.batch_size == 1 and self.is_overdue:
            self.current = self.compiled()
        self.current.init_root(rows, trees)


class StartingPredictor:
    def __init__(self, nodes: Nodes, lay_out: Callable[[Nodes], Any]) -> None:
        self.nodes, self.lay_out = nodes, lay_out

    @cached_property
    def _compiled(self) -> Any:
        return self.lay_out(self.nodes)

    def __getattr__(self, name: str) -> Any:
        """For `FewRows`, whose one small kernel is always compiled."""
        return getattr(self._compiled, name)

    def _for_rows(self, X: Matrix, n_trees: int) -> Any:
        n_values = X.shape[0] * n_trees * self.nodes.value.shape[1]
        account = _allowed("predict", isinstance(X, np.ndarray) and 0 < n_values <= MOST_PATHS)
        if account is None:
            return self._compiled
        return Uncompiled(PORTABLE.predictor(self.nodes), account)

    def add(self, backend: Backend, X: Matrix, raw: np.ndarray, first: int, stop: int) -> None:
        self._for_rows(X, stop - first).add(backend, X, raw, first, stop)

    def leaves(self, backend: Backend, X: Matrix, first: int, stop: int) -> np.ndarray:
        return self._for_rows(X, stop - first).leaves(backend, X, first, stop)


class StartingExplainer:
    """Permutation importance always takes the kernels, which compile in a moment."""

    def __init__(self, compiled: Explainer) -> None:
        self.compiled, self.add_changes = compiled, compiled.add_changes

    def contributions(self, problem: ShapProblem, blocks: np.ndarray, n_rows: int) -> np.ndarray:
        is_plain = not problem.pairs and len(problem.background) == 0
        is_small = len(problem.preorder.threshold) * len(problem.scales) <= MOST_SHAP_SPLITS
        account = _allowed("shap", is_plain and is_small and n_rows <= MOST_SHAP_ROWS)
        explainer = self.compiled if account is None else Uncompiled(PORTABLE.explainer(), account)
        return explainer.contributions(problem, blocks, n_rows)
