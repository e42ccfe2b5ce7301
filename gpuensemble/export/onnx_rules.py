"""A pointwise rule as ONNX operators: it is run on symbols that record what is done to them."""

from collections.abc import Callable
from functools import partial, partialmethod
from types import FunctionType
from typing import TYPE_CHECKING, NoReturn

from gpuensemble.backends.rules import elementary, ops
from gpuensemble.model.links import Rule

if TYPE_CHECKING:
    from gpuensemble.export.onnx_graph import Graph

# The rules that have an operator of their own. All others are traced.
OPERATORS: dict[object, str] = {
    elementary.exp: "Exp",
    elementary.log: "Log",
    ops.minimum: "Min",
    ops.maximum: "Max",
    ops.where: "Where",
}


def trace(graph: "Graph", rule: Rule, x: str) -> str:
    """Add the operators that apply a rule to the float64 value x, and return their result."""
    try:
        return _on_symbols(graph, rule)(_Symbol(graph, x)).name
    except (TypeError, AttributeError) as error:
        raise ValueError(
            f"The link {rule.__name__} has no form in ONNX. Export with raw=True, and apply it to "
            "the predictions."
        ) from error


def _on_symbols(graph: "Graph", rule: Callable[..., object]) -> Callable[..., "_Symbol"]:
    """A copy of the rule, in which the rules that it calls take symbols too."""
    if rule in OPERATORS:
        return partial(_apply, graph, OPERATORS[rule])
    if not isinstance(rule, FunctionType) or rule.__module__ == ops.__name__:
        raise TypeError(f"ONNX has no operator for {rule!r}.")
    scope = rule.__globals__
    callees = [name for name in rule.__code__.co_names if callable(scope.get(name))]
    scope = scope | {name: _on_symbols(graph, scope[name]) for name in callees}
    return FunctionType(rule.__code__, scope, closure=rule.__closure__)


def _apply(graph: "Graph", operator: str, *operands: "_Symbol | float") -> "_Symbol":
    inputs = [x.name if isinstance(x, _Symbol) else float(x) for x in operands]
    return _Symbol(graph, graph.apply(operator, *inputs))


class _Symbol:
    """A value in the graph."""

    def __init__(self, graph: "Graph", name: str) -> None:
        self.graph, self.name = graph, name

    def _first(self, operator: str, *others: "_Symbol | float") -> "_Symbol":
        return _apply(self.graph, operator, self, *others)

    def _second(self, operator: str, other: float) -> "_Symbol":
        return _apply(self.graph, operator, other, self)

    def __sub__(self, other: "_Symbol | float") -> "_Symbol":
        return self._first("Sum", -other)

    def __bool__(self) -> NoReturn:
        raise TypeError("A pointwise rule does not branch.")

    # onnxruntime drops an `Add` or a `Sub` of a number that is 0 in float32, but not a `Sum`.
    __add__ = __radd__ = partialmethod(_first, "Sum")
    __rsub__ = partialmethod(_second, "Sub")
    __mul__ = __rmul__ = partialmethod(_first, "Mul")
    __truediv__ = partialmethod(_first, "Div")
    __rtruediv__ = partialmethod(_second, "Div")
    __abs__ = partialmethod(_first, "Abs")
    __lt__ = partialmethod(_first, "Less")
    __le__ = partialmethod(_first, "LessOrEqual")
    __gt__ = partialmethod(_first, "Greater")
    __ge__ = partialmethod(_first, "GreaterOrEqual")
    __eq__ = partialmethod(_first, "Equal")  # type: ignore[assignment]
    __and__ = partialmethod(_first, "And")
    __or__ = partialmethod(_first, "Or")
    __invert__ = partialmethod(_first, "Not")

    def __neg__(self) -> "_Symbol":
        return self._first("Neg")
