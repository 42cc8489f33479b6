"""A model of transformers' as llama.cpp wants it."""

from __future__ import annotations

from array import array
from collections.abc import Iterator, Sequence

from tensorsmith.core.checkpoint import scope_of
from tensorsmith.core.tensor import Tensor, as_tensor
from tensorsmith.dtype import DTYPES
from tensorsmith.errors import ArgumentError, some_of
from tensorsmith.formats.base import Input
from tensorsmith.formats.gguf import llama_cpp
from tensorsmith.formats.gguf.values import Value
from tensorsmith.models import architectures, experts, layers, pooling, vocabulary
from tensorsmith.models.architectures import keys
from tensorsmith.models.architectures.settings import Translation
from tensorsmith.models.architectures.tensors import EMBEDDING, HEAD_WEIGHT, OUTPUT, Slot, path_of, slots_of
from tensorsmith.models.embeddings import TIE_KEY
from tensorsmith.models.model import Model
from tensorsmith.sources.computed import constant
from tensorsmith.sources.deferred import deferred_cast
from tensorsmith.sources.mosaic import stacked
from tensorsmith.sources.view import tie_key
from tensorsmith.storage import system
from tensorsmith.storage.places import Place
from tensorsmith.transforms.decode import with_plain_weights
from tensorsmith.transforms.lora.config import is_task_head
from tensorsmith.transforms.targets.adapter import as_gguf_adapter
from tensorsmith.transforms.targets.matching import Stock, naming
from tensorsmith.transforms.union import is_adapter

_FLOAT32 = DTYPES["float32"]


def exported(model: Model, *, has_dtype: bool, is_selected: bool) -> Model:
    """`has_dtype` says that a cast will follow."""
    with naming(model):
        if is_adapter(model):
            return as_gguf_adapter(model)
        folder = _folder_of(model)
        model = with_plain_weights(model, in_stated_dtype=not has_dtype)
        return _Export(model, folder).result(is_selected=is_selected)


def _folder_of(model: Model) -> Place:
    """That has its config."""
    if model.is_pipeline:
        names = some_of([component.name for component in model.components], 8)
        raise ArgumentError(f"llama.cpp takes one model, and this folder has {names}. Choose one with --root.")
    config = model.components[0].config
    if config.is_made:
        raise ArgumentError("this model has come from GGUF. Save it as a folder, and convert that.")
    if config.file is None or not config.exists:
        raise ArgumentError(
            "llama.cpp needs the model's config and tokenizer, and there is no config.json beside its weights. "
            "Put those files there, or use like= in Python. For only a GGUF container, leave out --target and "
            "choose block types with --tensor-type."
        )
    return config.file.parent


class _Export:
    def __init__(self, model: Model, folder: Place) -> None:
        self._model, self._folder = model, folder
        self._architecture, self._translation = architectures.from_config(model.components[0].config.content)
        self._notes: list[str] = []
        self._warnings = self._translation.warnings
        if (number := pooling.pooling_in(Input(folder, scope_of(model)))) is not None:
            self._translation.entries[keys.POOLING] = number

    def result(self, *, is_selected: bool) -> Model:
        stock = Stock(self._model, self._by_path(), f"llama.cpp's {self._architecture.gguf}")
        slots = self._without_tied_head(slots_of(self._architecture, self._translation), stock.tensors)
        tensors = [*_vectors(self._translation), *self._placed(slots, stock)]
        self._settle(stock, is_selected=is_selected)
        metadata = self._metadata()
        tensors.sort(key=lambda named: llama_cpp.file_order(named[0]))
        result = self._model.derive(tensors, metadata, notes=self._notes)
        result = result.without_folder()
        result.warnings = (*result.warnings, *self._warnings)
        return result

    def _settle(self, stock: Stock, *, is_selected: bool) -> None:
        """A tensor may be missing only if the user has left some out."""
        if heads := [str(tensor.name) for path, tensor in stock.tensors.items() if is_task_head(path)]:
            raise ArgumentError(
                f"{some_of(heads)}: this is the head of a classifier, which is not mapped for llama.cpp"
            )
        lacks = f"lacks {some_of(stock.missing)}" if stock.missing else None
        if lacks:
            advice = f"It also {lacks}. Match the names with --root or --rename."
        else:
            advice = "The model would compute something else without them. If that is meant, use --exclude."
        stock.refuse_leftovers(advice)
        if not is_selected:
            stock.refuse_gaps()
        if lacks:
            self._warnings.append(f"the selection {lacks}, so the output won't load.")

    def _by_path(self) -> dict[str, Tensor]:
        architecture = self._architecture
        found: dict[str, Tensor] = {}
        unused, for_images = list[str](), list[str]()
        for name, tensor in experts.all_apart(self._model):
            path = path_of(name, architecture)
            if layers.is_computed(name) or architecture.is_unused(path):
                unused.append(name)
            elif architecture.is_for_images(path):
                for_images.append(name)
            elif tie_key(earlier := found.setdefault(path, tensor)) != tie_key(tensor):
                raise ArgumentError(f"{earlier.name!r} and {name!r} are both the model's {path!r}. Use --root.")
        if unused:
            self._notes.append(f"{some_of(unused)}, which llama.cpp doesn't use")
        if for_images:
            self._warnings.append(
                f"only the text model is written, without {some_of(for_images, 1)}, so it sees no images."
            )
        return found

    def _without_tied_head(self, slots: list[Slot], tensors: dict[str, Tensor]) -> list[Slot]:
        """llama.cpp then takes the embedding. As in transformers, a stored head that differs from it counts."""
        embedding = next(slot.pattern for slot in slots if slot.gguf == EMBEDDING)
        headless = [slot for slot in slots if slot.gguf != OUTPUT]
        is_tied, is_embedder = self._translation.config.get(TIE_KEY), keys.POOLING in self._translation.entries
        if HEAD_WEIGHT not in tensors:
            return headless if is_tied or is_embedder else slots
        head = tensors[HEAD_WEIGHT]
        if is_tied:
            tensors.setdefault(embedding, head)
        own = tensors.get(embedding)
        if own is not None and (tie_key(own) == tie_key(head) or (is_tied and own.equals(head))):
            del tensors[HEAD_WEIGHT]
            return headless
        return slots

    def _placed(self, slots: Sequence[Slot], stock: Stock) -> Iterator[tuple[str, Tensor]]:
        head_size = self._translation.entries[keys.HEAD_SIZE]
        for slot in slots:
            taken = [stock.take(path, slot.shape_in_transformers) for path in slot.paths]
            parts = [_computable(slot.gguf, part) for part in taken if part is not None]
            if len(parts) < len(taken):
                continue
            first = parts[0]
            if slot.is_stack:
                stack = stacked(parts)
                yield slot.gguf, Tensor(stack.source, stack.layout, None, (*first.history, "stacked from experts"))
            else:
                result = slot.module.relayout.to_gguf(first, head_size)
                yield slot.gguf, Tensor(result.source, result.layout, first.name, first.history)

    def _metadata(self) -> dict[str, Value]:
        model, translation = self._model, self._translation
        folders = [self._folder] if model.tokenizer_folder is None else [model.tokenizer_folder, self._folder]
        rows = translation.entries[keys.VOCABULARY]
        tokenizer = vocabulary.to_gguf(folders, scope_of(model), translation.config, rows)
        system.return_freed_memory()
        self._warnings += tokenizer.warnings
        if dropped := [key for key in model.metadata if key != "format"]:
            self._notes.append(f"the metadata {some_of(dropped)}")
        return self._architecture.metadata("model", translation.entries) | tokenizer.entries


def _computable(name: str, tensor: Tensor) -> Tensor:
    """In a dtype that llama.cpp can compute with under this name."""
    required = llama_cpp.required_dtype(name, tensor)
    is_fit = required != _FLOAT32 and tensor.dtype.name in llama_cpp.FLOAT_DTYPES
    return tensor if is_fit else deferred_cast(tensor, _FLOAT32)


def _vectors(translation: Translation) -> Iterator[tuple[str, Tensor]]:
    for name, values in translation.vectors.items():
        yield f"{name}.weight", as_tensor(constant(array("f", values).tobytes(), _FLOAT32))
