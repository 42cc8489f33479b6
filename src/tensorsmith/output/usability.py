"""The promise that exit 0 means usable: what to say when an output won't be what its user expects."""

from __future__ import annotations

import json
from collections.abc import Iterator

from tensorsmith.errors import some_of
from tensorsmith.formats.names import is_state_tensor
from tensorsmith.jobs.destination import Destination
from tensorsmith.models.config import LAYER_COUNT_KEYS, Config
from tensorsmith.models.model import Model
from tensorsmith.output.plan import Plan

_STRUCTURAL_KEYS = ("tie_word_embeddings", "vocab_size", "architectures", *LAYER_COUNT_KEYS)


def warnings_for(model: Model, destination: Destination, plan: Plan, *, is_quantized: bool) -> tuple[str, ...]:
    """Those that its transforms gave, and those that depend on where it goes."""
    found = _about_folder(model, destination, plan) if destination.is_folder else _about_file(model, destination)
    flattened = () if plan.is_nested else _about_nesting(model, destination)
    quantized = _about_quantization(model, destination) if is_quantized else ()
    return tuple(dict.fromkeys((*model.warnings, *found, *flattened, *quantized)))


def _about_nesting(model: Model, destination: Destination) -> Iterator[str]:
    if destination.format.name != "pytorch" or model.origin.nested is None:
        return
    # An optimizer's `state` lies beside its `param_groups`.
    owners = {key.partition("param_groups.")[0] for key in model.metadata if "param_groups." in key}
    states = tuple(f"{owner}state." for owner in owners)
    if any(name.startswith(states) for name in model):
        yield (
            "the optimizer's state is written as a flat dict of tensors, without its param_groups, and no optimizer "
            "loads that. For a file that training can go on from, add --keep-nesting."
        )


def _about_quantization(model: Model, destination: Destination) -> Iterator[str]:
    if destination.format.name != "safetensors":
        return
    if not destination.is_folder:
        yield "loaders need a config to read quantised weights, and one file has none. End the destination with '/'."
    elif not model.components[0].config.mentions("model_type"):
        yield (
            "the source has no config, so config.json only describes the quantisation. For a model that loads, put "
            "its config.json and its tokenizer's files in the source's folder and give that folder, or use like= in "
            "Python."
        )


def _structural_changes(config: Config) -> list[str]:
    if not config.is_edited:
        return []
    changed = (key for key in _STRUCTURAL_KEYS if config.content.get(key) != config.original.get(key))
    return [f"{key}={json.dumps(config.content.get(key))}" for key in changed]


def _about_file(model: Model, destination: Destination) -> Iterator[str]:
    if model.made_files:
        yield "one file has no config or tokenizer. For a model that transformers loads, end the destination with '/'."
    elif changes := _structural_changes(model.components[0].config):
        yield (
            f"the model now needs {' and '.join(changes)} in its config, and one file has none. "
            f"For a folder with that config, give the source's folder, and end the destination with '/'."
        )
    if model.is_pipeline:
        yield (
            "the folder's components are now in one file, each under its name and without its config, and no library "
            "loads that. For a folder like the source, end the destination with '/'. For one component, add --root."
        )
    elif destination.format.name == "gguf" and model.origin.folder and model.components[0].config.exists:
        from tensorsmith.formats.gguf import llama_cpp

        if model.origin.format != "gguf" and not llama_cpp.has_own_names(model):
            yield (
                "llama.cpp can't load this GGUF file: it has the model's own tensor names, and no architecture or "
                "tokenizer. For one that it runs, add --target llama.cpp."
            )


def _about_training_state(model: Model) -> Iterator[str]:
    if model.origin.format == "safetensors" or not model.components[0].config.mentions("model_type"):
        return
    if state := [name for name, tensor in model.items() if tensor.ndim and is_state_tensor(name)]:
        yield (
            f"the state of training is written as if it were weights: {some_of(state, 1)}. For the model alone, give "
            f"its whole key to --root, such as app.model, or --exclude the rest. `inspect --depth 2` shows the keys."
        )


def _about_gguf_names(model: Model) -> Iterator[str]:
    if model.origin.format != "gguf":
        return
    from tensorsmith.formats.gguf import llama_cpp
    from tensorsmith.models.architectures import advice_for_gguf_names

    if llama_cpp.has_own_names(model):
        advice = advice_for_gguf_names(model.metadata)
        yield f"transformers can't load this folder: its tensors have llama.cpp's names and layouts. {advice}"


def _about_folder(model: Model, destination: Destination, plan: Plan) -> Iterator[str]:
    from tensorsmith.models.consistency import disagreements
    from tensorsmith.output.folder import is_in_place
    from tensorsmith.output.joining import about_joining
    from tensorsmith.output.leftovers import about_leftovers

    yield from about_leftovers(model, plan)
    yield from about_joining(model, plan)
    yield from _about_training_state(model)
    yield from _about_gguf_names(model)
    emptied = []
    for component in model.components:
        if model.described is None and not component.config.keys_set:
            continue
        part = model.part(component.name)
        if component.name and not part:
            emptied.append(component.name)
            continue
        for warning in disagreements(part, component.prefix):
            yield f"in {component.name}, {warning}" if component.name else warning
    if emptied and not is_in_place(model, destination.path):
        yield (
            f"no tensor of {some_of(emptied, 8)} was selected, so the output lacks that part, and won't load unless "
            f"it is passed in. To convert some parts and keep the others as they are, use --keep-dtype."
        )
