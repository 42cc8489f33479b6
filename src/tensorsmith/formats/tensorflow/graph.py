"""A GraphDef, alone or in a SavedModel. Once it is frozen, its weights are the values of its Const nodes.

A tensor has its node's name. One in a function of the graph's library has that function's name in front.
"""

from __future__ import annotations

from collections.abc import Iterable

from tensorsmith.base import limits
from tensorsmith.core.checkpoint import Checkpoint
from tensorsmith.core.tensor import Tensor
from tensorsmith.errors import some_of
from tensorsmith.formats.base import Input
from tensorsmith.formats.protobuf import Field, Wire
from tensorsmith.formats.tensorflow import messages

_META_GRAPHS, _GRAPH = 2, 2  # fields of SavedModel, and of MetaGraphDef
_NODES, _LIBRARY = 1, 2  # of GraphDef
_FUNCTIONS, _SIGNATURE, _FUNCTION_NODES = 1, 1, 3  # of the library, and of FunctionDef
_NAME, _OPERATION, _ATTRIBUTES = 1, 2, 5  # of NodeDef
_TENSOR = 8  # of AttrValue
# About the microseconds that each takes, without the fields inside it.
_STEPS_OF_A_FIELD, _STEPS_OF_A_NODE, _STEPS_OF_A_CONSTANT = 3, 10, 30
_VARIABLE_OPERATIONS = ("Variable", "VariableV2", "VarHandleOp")


class Graph:
    def __init__(self, file: Input, *, is_saved_model: bool = False) -> None:
        self._file, self._wire = file, Wire(file.storage, _STEPS_OF_A_FIELD)
        self._entries = limits.Budget(limits.ENTRIES, file.path)
        self._constants: list[tuple[str, Tensor]] = []
        self._others: list[str] = []
        self.variables: list[str] = []
        if not is_saved_model:
            self._add_graph(self._wire.whole, "")
            return
        for number, meta_graph in enumerate(self._all(self._wire.whole, _META_GRAPHS)):
            for graph in self._all(meta_graph, _GRAPH):
                self._add_graph(graph, f"graph_{number}/" if number else "")

    def _all(self, message: Field, number: int) -> Iterable[Field]:
        return (field for field in self._wire.fields(message) if field.number == number)

    def _add_graph(self, graph: Field, prefix: str) -> None:
        for field in self._wire.fields(graph):
            if field.number == _NODES:
                self._add_node(field, prefix)
            elif field.number == _LIBRARY:
                for function in self._all(field, _FUNCTIONS):
                    self._add_function(function, prefix)

    def _add_function(self, function: Field, prefix: str) -> None:
        signatures, nodes = self._wire.grouped(function, _SIGNATURE, _FUNCTION_NODES)
        name = self._wire.text(*self._all(signatures[-1], _NAME))
        for node in nodes:
            self._add_node(node, f"{prefix}{name}/")

    def _add_node(self, node: Field, prefix: str) -> None:
        wire = self._wire
        names, operations, attributes = wire.grouped(node, _NAME, _OPERATION, _ATTRIBUTES)
        wire.steps.spend(_STEPS_OF_A_NODE)
        wire.text_bytes.spend(len(prefix))
        name, operation = prefix + wire.text(*names), wire.text(*operations)
        if operation in _VARIABLE_OPERATIONS:
            self.variables.append(name)
        if operation != "Const":
            return
        for attribute in attributes:
            keys, values = wire.grouped(attribute, 1, 2)
            if wire.text(*keys) == "value":
                (tensors,) = wire.grouped(values[-1], _TENSOR)
                self._add_constant(name, tensors[-1])

    def _add_constant(self, name: str, message: Field) -> None:
        self._entries.spend()
        self._wire.steps.spend(_STEPS_OF_A_CONSTANT)
        tensor = messages.TensorProto(self._wire, message, name).constant()
        if messages.has_no_numbers(tensor.dtype):
            self._others.append(name)
        else:
            self._constants.append((name, tensor))

    def checkpoint(self) -> Checkpoint:
        notes = messages.without_numbers(self._others, {})
        if self.variables:
            notes.append(
                f"the variables {some_of(self.variables)}: this graph isn't frozen, so their values are in a checkpoint"
            )
        return self._file.checkpoint(self._constants, {}, messages.FORMAT, notes=tuple(notes))
