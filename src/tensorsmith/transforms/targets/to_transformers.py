"""A model of llama.cpp's as transformers wants it."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from tensorsmith.core.tensor import Tensor
from tensorsmith.errors import ArgumentError, some_of
from tensorsmith.formats.gguf.entries import typed
from tensorsmith.formats.gguf.keys import ARCHITECTURE, FILE_TYPE, NO_ARCHITECTURE, TYPE
from tensorsmith.models import architectures, experts, pooling, vocabulary
from tensorsmith.models.architectures import keys, rope
from tensorsmith.models.architectures.base import HEAD, Architecture
from tensorsmith.models.architectures.settings import Translation
from tensorsmith.models.architectures.tensors import EMBEDDING, HEAD_WEIGHT, OUTPUT, Slot, name_of, path_of, slots_of
from tensorsmith.models.config import Section
from tensorsmith.models.embeddings import TIE_KEY
from tensorsmith.models.model import Model
from tensorsmith.transforms.decode import with_plain_weights
from tensorsmith.transforms.targets.matching import Stock, naming

_TOKEN_IDS = {"bos_token_id": "bos_token_id", "eos_token_id": "eos_token_id", "pad_token_id": "padding_token_id"}
_OTHER_ENDS = ("eot_token_id", "eom_token_id")  # of a turn, and of a message
_MOST_DIVISORS = 1 << 16


def imported(model: Model) -> Model:
    with naming(model):
        architecture = _architecture_of(model)
        losses = _rounding_of(model)
        tensors = dict(with_plain_weights(model, in_stated_dtype=False).items())
        translation = _translated(model, architecture, tensors)
        stock = Stock(model, tensors, f"transformers' {architecture.class_name}")
        slots = [slot for slot in slots_of(architecture, translation) if slot.gguf != OUTPUT or OUTPUT in model]
        placed = dict(_placed(slots, stock, architecture, translation))
        stock.refuse_leftovers()
        stock.refuse_gaps()
        tokenizer = vocabulary.from_gguf(model.metadata)
    config = translation.config | _token_ids(model) | dict.fromkeys(("dtype", "torch_dtype"), _main_dtype(placed))
    result = model.derive(placed.items(), {}, notes=list(_notes(model, architecture)))
    result = result.without_folder(config)
    result.described = {name: tensor.shape for name, tensor in placed.items()}
    result.made_files = {**tokenizer.files, **_pooling_files(translation)}
    result.warnings = (*result.warnings, *losses, *tokenizer.warnings)
    return result


def paired(model: Model, other: Model) -> list[Model]:
    """`model` is an imported one, and gets the other's names. The other's fused experts are taken apart."""
    config = model.components[0].config.content
    other = other.derive(experts.all_apart(other))
    architecture = architectures.of_model_type(config["model_type"])
    theirs = {path_of(name, architecture): name for name in other}
    embedding = next(f"{each.path}.weight" for each in architecture.modules if f"{each.gguf}.weight" == EMBEDDING)
    tensors: dict[str, Tensor] = {}
    for name, tensor in model.items():
        path = path_of(name, architecture)
        paths = (path, HEAD_WEIGHT) if path == embedding and config.get(TIE_KEY) else (path,)
        names = [name if each == path and name in other else theirs[each] for each in paths if each in theirs]
        tensors |= dict.fromkeys(names or [name], tensor)
    return [model.derive(tensors.items()), other]


def _architecture_of(model: Model) -> Architecture:
    name, kind = model.metadata.get(ARCHITECTURE, NO_ARCHITECTURE), model.metadata.get(TYPE, "model")
    if kind != "model":
        raise ArgumentError(f"its general.type is {kind!r}, and only a whole model is mapped for transformers")
    return architectures.named_in_gguf(name, has_experts=model.metadata.get(f"{name}.{keys.EXPERTS}", "0") != "0")


def _rounding_of(model: Model) -> list[str]:
    counts = Counter(tensor.dtype.name for tensor in model.values() if tensor.dtype.kind == "quantized")
    kinds = ", ".join(f"{count:,} in {dtype}" for dtype, count in counts.most_common())
    return [f"the weights were quantised ({kinds}), and decoding doesn't undo that rounding."] if counts else []


def _entry(model: Model, key: str) -> Any:
    """Typed, also if it has been text in another format."""
    value = typed(key, model.metadata[key], model.metadata[ARCHITECTURE])
    content = value.load()
    if isinstance(content, list) and content and content == content[:1] * len(content):  # the same in each layer
        return content[0]
    return float(f"{content:.7g}") if value.type_name == "float32" else content


def _translated(model: Model, architecture: Architecture, tensors: dict[str, Tensor]) -> Translation:
    """Takes those that are settings out of `tensors`."""
    prefix = f"{architecture.gguf}."
    own = (key for key in model.metadata if key.startswith(prefix) or key == keys.TOKEN_TYPES)
    translation = Translation(entries={key.removeprefix(prefix): _entry(model, key) for key in own})
    if EMBEDDING in model and model[EMBEDDING].ndim:
        translation.entries[keys.VOCABULARY] = len(model[EMBEDDING])
    for name in rope.VECTORS:
        if (vector := tensors.pop(f"{name}.weight", None)) is not None and vector.size <= _MOST_DIVISORS:
            translation.vectors[name] = [float(f"{value:.8g}") for value in vector.reshape(-1).tolist()]
    config = translation.config
    config |= {"architectures": [architecture.class_name], "model_type": architecture.model_type}
    for setting in architecture.settings:
        setting.from_gguf(translation)
    for module in architecture.modules:
        if isinstance(module.bias, str):
            config[module.bias] = config.get(module.bias) or f"blk.0.{module.gguf}.bias" in tensors
        if module.path == HEAD:
            config[TIE_KEY] = OUTPUT not in tensors
    return translation


def _placed(
    slots: Sequence[Slot], stock: Stock, architecture: Architecture, translation: Translation
) -> Iterator[tuple[str, Tensor]]:
    for slot in slots:
        if (tensor := stock.take(slot.gguf, slot.shape)) is None:
            continue
        whole = slot.module.relayout.from_gguf(tensor, translation.entries[keys.HEAD_SIZE])
        for number, path in enumerate(slot.paths):
            part = whole[number] if slot.is_stack else whole
            yield name_of(path, architecture), Tensor(part.source, part.layout, tensor.name, tensor.history)


def _token_ids(model: Model) -> Section:
    def stated(*names: str) -> list[int]:
        texts = (model.metadata.get(f"tokenizer.ggml.{name}", "") for name in names)
        return list(dict.fromkeys(int(text) for text in texts if text.isdecimal()))

    ids: Section = {key: next(iter(stated(name)), None) for key, name in _TOKEN_IDS.items()}
    ends = stated("eos_token_id", *_OTHER_ENDS)
    return ids | {"eos_token_id": ends} if len(ends) > 1 else ids


def _main_dtype(tensors: Mapping[str, Tensor]) -> str:
    sizes: Counter[str] = Counter()
    for tensor in tensors.values():
        sizes[tensor.dtype.name] += tensor.size
    return max(sizes, key=sizes.__getitem__, default="float32")


def _pooling_files(translation: Translation) -> dict[str, Callable[[], bytes]]:
    files = pooling.files_for(translation.entries.get(keys.POOLING), translation.entries[keys.WIDTH])
    return {path: partial(str.encode, json.dumps(content, indent=2)) for path, content in files.items()}


def _notes(model: Model, architecture: Architecture) -> Iterator[str]:
    used = (f"{architecture.gguf}.", "tokenizer.", ARCHITECTURE, TYPE, FILE_TYPE, "general.quantiz")
    if others := [key for key in model.metadata if not key.startswith(used)]:
        yield f"the metadata {some_of(others)}"
    if architecture.lost:
        yield f"{architecture.lost}, which GGUF doesn't hold"
