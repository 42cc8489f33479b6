"""ONNX: one protobuf message, whose graphs hold tensors as initializers and as Constant nodes.

A tensor keeps its own name. Only where graphs share a name do the inner ones get a prefix, made of
the output of the node that holds the graph and of its attribute: `y/then_branch/weight`.
The classical models of `ai.onnx.ml` keep their weights in lists that are attributes: `y/coefficients`.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from tensorsmith.base import limits
from tensorsmith.base.units import KIB
from tensorsmith.core.checkpoint import Checkpoint
from tensorsmith.core.tensor import Tensor
from tensorsmith.errors import FormatError, some_of
from tensorsmith.formats.base import Input, bytes_of
from tensorsmith.formats.onnx.tensors import Tensors, pairs
from tensorsmith.formats.protobuf import BYTES, VARINT, Field, Wire
from tensorsmith.formats.unlisted import Unlisted

# The fields of ModelProto.
_IR_VERSION, _PRODUCER, _PRODUCER_VERSION, _GRAPH = 1, 2, 3, 7
_OPSETS, _PROPERTIES, _TRAINING, _FUNCTIONS = 8, 14, 20, 25
_MODEL_WIRES = {1: VARINT, 5: VARINT} | dict.fromkeys((2, 3, 4, 6, 7, 8, 14, 20, 25, 26), BYTES)
# Those of GraphProto, which are all text or messages.
_NODE, _INITIALIZER, _SPARSE_INITIALIZER = 1, 5, 15
_GRAPH_FIELDS = (1, 2, 5, 10, 11, 12, 13, 14, 15, 16)
# A Constant's attributes that aren't tensors: (field of AttributeProto, dtype).
_LISTED = {
    "value_float": (2, "float32"),
    "value_int": (3, "int64"),
    "value_string": (4, "string"),
    "value_floats": (7, "float32"),
    "value_ints": (8, "int64"),
    "value_strings": (9, "string"),
}
# More fields of AttributeProto.
_TEXT, _TENSOR, _FLOATS, _INTS, _TENSORS, _SPARSE_TENSOR, _SPARSE_TENSORS = 4, 5, 7, 8, 10, 22, 23
_STANDARD_DOMAINS, _CLASSICAL_DOMAIN = ("", "ai.onnx"), "ai.onnx.ml"
_LONGEST_TEXT = 1 * KIB  # a longer one may be a compiled model
_MOST_FIELDS_BEFORE_GRAPH = 256


def sniff(source: Input) -> bool:
    """There is no signature. A version must come first, and then only a model's fields until a graph starts."""
    head = source.head
    if len(head) < 2 or head[0] != _IR_VERSION << 3 or not 0 < head[1] < 64:
        return False
    wire, position, size = Wire(source.storage), 2, source.storage.size
    # All there is to go by if the file ends before its graph.
    is_likely = source.path.suffix.lower() == ".onnx"
    for _ in range(_MOST_FIELDS_BEFORE_GRAPH):
        try:
            field = wire.field(position)
            if _MODEL_WIRES.get(field.number) != field.wire:
                return False
            if field.number == _GRAPH:
                position = field.start
                first = wire.field(position)
                return first.number in _GRAPH_FIELDS and first.wire == BYTES and first.stop <= field.stop
        except FormatError:
            return is_likely and size - position < 8
        if field.number == _PRODUCER:
            producer = head[field.start : field.stop].decode("latin-1")
            is_likely |= len(producer) > 3 and producer.isascii() and producer.isprintable()
        position = field.stop
    return False


def read(source: Input) -> Checkpoint:
    wire = Wire(source.storage)
    versions, producer, producer_version, graphs, opsets, properties, training, functions = wire.grouped(
        wire.whole, _IR_VERSION, _PRODUCER, _PRODUCER_VERSION, _GRAPH, _OPSETS, _PROPERTIES, _TRAINING, _FUNCTIONS
    )
    # A cut between two fields leaves a valid message. Operator sets follow the graph, and version 3 requires them.
    if not graphs or (not opsets and versions[-1].value >= 3):
        raise source.error(
            f"the file is truncated: the ONNX model has no {'operator set' if graphs else 'graph'}. "
            f"If it was downloaded, fetch it again."
        )
    walk = _Walk(source, wire)
    for graph in graphs:
        walk.graph(graph, ())
    for number, message in enumerate(training):
        for role, found in zip(("initialization", "algorithm"), wire.grouped(message, 1, 2), strict=True):
            for graph in found:
                walk.graph(graph, (f"training_{number}/{role}",))
    for function in functions:
        nodes, *naming = wire.grouped(function, 7, 10, 1, 13)  # then its domain, name and overload
        parts = [wire.text(*part) for part in naming]
        function_name = ".".join(filter(None, parts))
        for node in nodes:
            walk.node(node, (function_name,))

    uses = Counter(name for _, name, _ in walk.found)
    tensors = [("/".join((*scope, name)) if uses[name] > 1 else name, tensor) for scope, name, tensor in walk.found]
    made_by = {"producer_name": wire.text(*producer), "producer_version": wire.text(*producer_version)}
    metadata = {key: text for key, text in made_by.items() if text} | pairs(wire, properties)
    note = f"the tensors that are attributes of {some_of(list(walk.passed))} nodes"
    notes = (Unlisted.of(note, walk.unlisted),) if walk.passed else ()
    return source.checkpoint(tensors, metadata, "onnx", notes=notes)


class _Walk:
    def __init__(self, source: Input, wire: Wire) -> None:
        self.found: list[tuple[tuple[str, ...], str, Tensor]] = []  # (scope, name, tensor)
        self.passed: dict[str, None] = {}  # the operators whose attributes are passed over, in order
        self.unlisted: dict[str, Tensor] = {}  # the attributes of those
        self._storage = source.storage
        self._path, self._wire, self._tensors = source.path, wire, Tensors(source, wire)
        self._entries = limits.Budget(limits.ENTRIES, source.path)

    def _add(self, scope: tuple[str, ...], named: tuple[str, Tensor]) -> None:
        self.found.append((scope, *named))
        self._entries.spend()
        self._wire.steps.spend(15)
        self._wire.text_bytes.spend(sum(map(len, scope)))  # which may become a prefix of the name

    def _pass_over(self, operator: str, name: str, tensor: Tensor) -> None:
        self.passed[operator] = None
        self._entries.spend()
        self._wire.text_bytes.spend(len(name))
        if not tensor.source.problem:
            self.unlisted[f"{name} #{len(self.unlisted)}" if name in self.unlisted else name] = tensor

    def _attribute_data(self, attribute: Field, domain: str) -> Iterator[Tensor]:
        """What may be weights. The lists of a standard operator, and integers outside `ai.onnx.ml`, are settings."""
        lists = set()
        for field in self._wire.fields(attribute):
            if field.number in (_TENSOR, _TENSORS):
                yield self._tensors.dense(field)[1]
            elif field.number in (_SPARSE_TENSOR, _SPARSE_TENSORS):
                yield self._tensors.sparse(field)[1]
            elif field.number == _TEXT and field.stop - field.start > _LONGEST_TEXT:
                yield bytes_of(self._storage.window(field.start, field.stop - field.start))
            else:
                lists.add(field.number)
        if _FLOATS in lists and domain not in _STANDARD_DOMAINS:
            yield self._tensors.listed(attribute, "", _FLOATS, "float32", is_scalar=False)[1]
        if _INTS in lists and domain == _CLASSICAL_DOMAIN:
            yield self._tensors.listed(attribute, "", _INTS, "int64", is_scalar=False)[1]

    def graph(self, graph: Field, scope: tuple[str, ...]) -> None:
        limits.NESTING.check(len(scope), self._path)
        for field in self._wire.fields(graph):
            if field.number == _NODE:
                self.node(field, scope)
            elif field.number == _INITIALIZER:
                self._add(scope, self._tensors.dense(field))
            elif field.number == _SPARSE_INITIALIZER:
                self._add(scope, self._tensors.sparse(field))

    def node(self, node: Field, scope: tuple[str, ...]) -> None:
        wire = self._wire
        outputs, operators, attributes, domains = wire.grouped(node, 2, 4, 5, 7)
        if not attributes:
            return
        output = next(filter(None, map(wire.text, outputs)), "")
        operator, domain = wire.text(*operators), wire.text(*domains)
        is_constant = operator == "Constant" and domain in _STANDARD_DOMAINS
        for attribute in attributes:
            names, dense, graph, graphs, sparse, references = wire.grouped(attribute, 1, 5, 6, 11, 22, 21)
            name = wire.text(*names)
            for number, inner in enumerate(graph + graphs):
                wire.text_bytes.spend(len(output) + len(name))
                self.graph(inner, (*scope, f"{output}/{name}/{number}" if graphs else f"{output}/{name}"))
            if operator == "ConstantOfShape":  # whose tensor is one fill value
                continue
            if domain == _CLASSICAL_DOMAIN:
                for tensor in self._attribute_data(attribute, domain):
                    wire.text_bytes.spend(len(output) + len(name))
                    self._add(scope, (f"{output}/{name}", tensor))
            elif not is_constant:
                for tensor in self._attribute_data(attribute, domain):
                    self._pass_over(operator, f"{output}/{name}", tensor)
            elif dense:
                self._add(scope, self._tensors.dense(dense[-1], output))
            elif sparse:
                self._add(scope, self._tensors.sparse(sparse[-1], output))
            elif name in _LISTED and not wire.text(*references):  # with a reference, a function's caller has the value
                is_scalar = not name.endswith("s")
                self._add(scope, self._tensors.listed(attribute, output, *_LISTED[name], is_scalar=is_scalar))
