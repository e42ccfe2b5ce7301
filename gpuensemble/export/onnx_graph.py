"""Writing an ONNX graph an operator at a time. No other module imports `onnx`."""

from collections.abc import Iterable

import numpy as np
import onnx
from numpy.typing import DTypeLike
from onnx import helper, numpy_helper

from gpuensemble.aliases import ArrayLike

ML = "ai.onnx.ml"
# The first releases that have `TreeEnsemble`, the only tree operator with float64 predictions.
OPSETS, IR_VERSION = {"": 21, ML: 5}, 10
ROWS = "rows"


class Graph:
    """Values are passed around by name. An array among an operator's inputs becomes a constant."""

    def __init__(self, input_names: Iterable[str]) -> None:
        opsets = [helper.make_opsetid(*opset) for opset in OPSETS.items()]
        self.model = onnx.ModelProto(
            ir_version=IR_VERSION, opset_import=opsets, producer_name="gpuensemble"
        )
        self.model.graph.name = "trees"
        self._taken = set(input_names)

    def input(self, name: str, dtype: DTypeLike, *shape: int, doc: str = "") -> str:
        self.model.graph.input.append(_value_info(name, dtype, shape, doc))
        return name

    def output(self, name: str, value: str, dtype: DTypeLike, *shape: int) -> None:
        name = self._fresh(name)
        self.model.graph.node.add(op_type="Identity", input=[value], output=[name])
        self.model.graph.output.append(_value_info(name, dtype, shape))

    def apply(self, operator: str, *inputs: ArrayLike, **attributes: ArrayLike) -> str:
        (result,) = self.apply_for(1, operator, *inputs, **attributes)
        return result

    def apply_for(
        self, n_results: int, operator: str, *inputs: ArrayLike, **attributes: ArrayLike
    ) -> list[str]:
        """An array is a tensor attribute, and a list of arrays one of their integers in turn."""
        names = [x if isinstance(x, str) else self._constant(np.asarray(x)) for x in inputs]
        stem = f"{operator}_{len(self.model.graph.node)}"
        results = [self._fresh(stem) for _ in range(n_results)]
        # In place, since each copy of a large node would cost as much as making it.
        node = self.model.graph.node.add(op_type=operator, input=names, output=results)
        if operator in ("LabelEncoder", "TreeEnsemble"):
            node.domain = ML
        for name, value in attributes.items():
            if isinstance(value, list):
                integers = node.attribute.add(name=name, type=onnx.AttributeProto.INTS).ints
                for part in value:
                    integers.extend(part.astype(np.int64).tolist())
            else:
                value = numpy_helper.from_array(value) if isinstance(value, np.ndarray) else value
                node.attribute.append(helper.make_attribute(name, value))
        return results

    def cast(self, value: str, dtype: DTypeLike) -> str:
        return self.apply("Cast", value, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def _constant(self, array: np.ndarray) -> str:
        name = self._fresh(f"constant_{len(self.model.graph.initializer)}")
        self.model.graph.initializer.append(numpy_helper.from_array(array, name))
        return name

    def _fresh(self, name: str) -> str:
        """Columns keep their names, so other values give way."""
        while name in self._taken:
            name += "_"
        self._taken.add(name)
        return name


def _value_info(
    name: str, dtype: DTypeLike, shape: tuple[int, ...], doc: str = ""
) -> onnx.ValueInfoProto:
    element = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    return helper.make_tensor_value_info(name, element, [ROWS, *shape], doc)
