"""Quantising a model's linear layers to compressed-tensors, which vLLM and transformers load."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial

from tensorsmith.core.checkpoint import scope_of
from tensorsmith.core.tensor import Tensor
from tensorsmith.dtype import DTYPES, DType
from tensorsmith.errors import ArgumentError, some_of
from tensorsmith.models import experts
from tensorsmith.models.config import Config, Section
from tensorsmith.models.model import Model
from tensorsmith.quantization import layers
from tensorsmith.quantization.encoding import ENCODINGS, Encoding, config_section, encoded, global_scale, misfit
from tensorsmith.sources.deferred import deferred_cast
from tensorsmith.sources.view import View, after_step
from tensorsmith.transforms.parts import mark_parts
from tensorsmith.transforms.patterns import matcher

_WORKING_DTYPES = ("float16", "bfloat16", "float32")


def _refuse_unfit(model: Model, model_type: str, scheme: str, dtype: DType | None) -> None:
    weights = model.components[0].weights
    if model.is_pipeline or (weights and weights.is_diffusers):
        raise ArgumentError(
            f"{model.where}diffusers doesn't load compressed-tensors, which --quantize {scheme} writes. "
            f"To quantise a text encoder or another transformers model in the folder, take it alone with --root."
        )
    if weights and weights.is_adapter:
        raise ArgumentError(f"{model.where}peft loads no quantised adapter. Quantise its base, or the merged model.")
    if model_type in layers.TYPES_WITHOUT_LINEAR_LAYERS:
        raise ArgumentError(f"{model.where}{model_type} has Conv1D layers, and compressed-tensors only Linear ones")
    if dtype is not None and dtype.name not in _WORKING_DTYPES:
        raise ArgumentError(f"with --quantize {scheme}, --dtype is that of the scales and the rest: bf16, fp16 or fp32")


def _with_experts_split(model: Model, model_type: str, is_kept: Callable[[str], bool]) -> tuple[Model, list[str]]:
    """Also gives the modules, new or fused, that the user keeps."""
    tensors, kept = dict[str, Tensor](), list[str]()
    for name, tensor in model.items():
        if not experts.is_fused(name, tensor) or not tensor.is_floating_point:
            tensors[name] = tensor
            continue
        layer = re.sub(r"(experts?|moe)\b.*", r"\1", name)
        stays = any(is_kept(other) for other in (name, f"{layer}.gate_up_proj", f"{layer}.down_proj") if other in model)
        split = experts.split(name, tensor, model_type) if experts.must_be_split(model_type) or not stays else None
        if split is None and not stays:
            glob = f"*.{layer.rpartition('.')[2]}.*"
            raise ArgumentError(
                f"{model.where}{name!r} holds the experts of {model_type or 'this model'} in one tensor, a layout that "
                f"tensorsmith can't quantise. To quantise the other layers only, add --keep-dtype '{glob}'."
            )
        tensors.update(split or {name: tensor})
        if stays:
            kept += [key.removesuffix(".weight") for key in split] if split else [f"{layer}."]
    return model.derive(tensors.items()), kept


def _kept(model: Model, modules: Mapping[str, Tensor], is_kept: Callable[[str], bool]) -> dict[str, str]:
    """The modules that stay as they are, each with the reason."""
    vocabulary = model.components[0].config.value("vocab_size")
    is_telling = vocabulary not in (
        model.components[0].config.value(key) for key in ("hidden_size", "intermediate_size")
    )
    tied = set(model.metadata.values())  # --dedupe has recorded other names for these
    reasons = {}
    for module, tensor in modules.items():
        name = f"{module}.weight"
        reason = "--keep-dtype" if is_kept(name) or is_kept(module) else layers.reason_to_keep(module)
        if is_telling and len(tensor) == vocabulary and not re.search(r"\.\d+\.", module):
            reason = reason or "an embedding"
        if reason := reason or ("tied" if name in tied else None):
            reasons[module] = reason
    units = {layers.unit_of(module, modules): module for module in reasons}
    for module in modules if units else ():
        if module not in reasons and (other := units.get(layers.unit_of(module, modules))):
            reasons[module] = f"vLLM fuses it with {other}"
    return reasons


def _fitted(model: Model, scheme: str, weights: Mapping[str, Tensor]) -> tuple[Model, Encoding]:
    """The scheme's encoding, or the first with narrower groups that holds every weight."""
    usual = ENCODINGS[scheme]
    shapes = {tensor.shape: f"{module}.weight" for module, tensor in reversed(list(weights.items()))}
    problems: list[str] = []
    for encoding in (usual, *(usual._replace(block=(1, group)) for group in usual.narrower_groups)):
        misfits = {name: problem for shape, name in shapes.items() if (problem := misfit(encoding, shape))}
        if not misfits:
            break
        name = list(misfits)[-1]
        problems.append(f"{name!r} has the shape {list(model[name].shape)}, and {misfits[name]}")
    else:
        names = [f"{module}.weight" for module, tensor in weights.items() if misfit(encoding, tensor.shape)]
        globs = sorted(
            {f"'*.{'.'.join(name.split('.')[-2:])}'" if name.count(".") > 1 else repr(name) for name in names}
        )
        raise ArgumentError(
            f"{model.where}{scheme} can't hold {some_of(names)}: {problems[-1]}. Use fp8 or w8a8, which hold any "
            f"width, or keep those layers: {' '.join(f'--keep-dtype {glob}' for glob in globs[:8])}"
        )
    if problems:
        model = model.with_warning(f"{scheme} uses groups of {encoding.block[1]} here, since {problems[0]}.")
    return _with_block_warning(model, encoding, weights), encoding


def _with_block_warning(model: Model, encoding: Encoding, weights: Mapping[str, Tensor]) -> Model:
    height = encoding.block[0]
    ragged = (module for module, tensor in weights.items() if len(tensor) % height)
    if inner := [module for module in ragged if module != layers.fused_with(module, weights)[-1]]:
        return model.with_warning(
            f"vLLM won't serve this model: it fuses {some_of(inner)} with the next layer, and their rows are no "
            f"multiple of {height}, so a block would span both. Use --quantize fp8."
        )
    return model


def _in_working_dtype(tensor: Tensor) -> Tensor:
    if tensor.dtype.name in _WORKING_DTYPES:
        return tensor
    return deferred_cast(tensor, DTYPES["float32" if tensor.itemsize > 4 else "bfloat16"])


def _tensors(
    model: Model, scheme: str, encoding: Encoding, weights: Mapping[str, Tensor], kept: Mapping[str, str]
) -> Iterator[tuple[str, Tensor]]:
    global_scales: dict[tuple[str, ...], View] = {}
    histories: dict[tuple[str, ...], tuple[str, ...]] = {}  # shared
    for name, tensor in model.items():
        module = name.removesuffix(".weight")
        if module == name or module not in weights:
            is_kept = module != name and module in kept
            yield name, after_step(tensor, f"kept: {kept[module]}", tensor) if is_kept else tensor
            continue
        fused = layers.fused_with(module, weights) if encoding.has_global_scale else ()
        if fused and fused not in global_scales:
            global_scales[fused] = global_scale([weights[each] for each in fused])
        history = histories.setdefault(tensor.history, (*tensor.history, f"quantised to {scheme}"))
        for suffix, part in encoded(weights[module], encoding, global_scales.get(fused)).items():
            key = name if suffix == "weight" else f"{module}.{suffix}"
            if key != name and key in model:
                raise ArgumentError(f"{model.where}quantising {name!r} would replace {key!r}. Exclude or rename that.")
            yield key, Tensor(part.source, part.layout, key, history)


def _state(section: Section, content: Section) -> None:
    content["quantization_config"] = section


def _described(model: Model, before: Model, section: Section) -> Model:
    """With the config that loaders need. It describes each weight that was quantised by that weight's parts."""
    (component,) = model.components
    if model.origin.folder is None:  # a config that happens to lie beside a lone file isn't its own
        component = component._replace(config=Config(None, scope_of(model)))
    model = model.with_components([component._replace(config=component.config.edited(partial(_state, section)))])
    if before.described is not None:
        changed = {
            name for name, tensor in before.items() if model.get(name) is None or model[name].shape != tensor.shape
        }
        as_described = {name for name in changed if before.described.get(name) == before[name].shape}
        model.described = {name: shape for name, shape in before.described.items() if name not in as_described}
    return model


def compressed(model: Model, scheme: str, keep_dtype: Sequence[str], dtype: DType | None) -> Model:
    config = model.components[0].config
    model_type, is_kept = str(config.content.get("model_type") or ""), matcher(*keep_dtype)
    _refuse_unfit(model, model_type, scheme, dtype)
    split, kept_experts = _with_experts_split(model, model_type, is_kept)
    modules = {
        name.removesuffix(".weight"): tensor
        for name, tensor in split.items()
        if name.endswith(".weight") and tensor.ndim == 2 and tensor.is_floating_point and tensor.size
    }
    by_user = set(kept_experts)
    kept = _kept(split, modules, lambda name: name in by_user or is_kept(name))
    weights = {module: _in_working_dtype(tensor) for module, tensor in modules.items() if module not in kept}
    if not weights:
        reason = f"all are kept, such as {some_of(list(kept))}" if kept else "no name of a matrix ends in '.weight'"
        raise ArgumentError(f"{model.where}there is no linear layer to quantise: {reason}")
    split, encoding = _fitted(split, scheme, weights)
    if alike := [module for module, reason in kept.items() if reason.startswith("vLLM")]:
        split = split.derive(notes=[f"the quantising of {some_of(alike)}, which vLLM fuses with layers that are kept"])
    ignore = layers.ignore_list([*kept, *kept_experts], is_composite="text_config" in config.content)
    result = split.derive(_tensors(split, scheme, encoding, weights, kept))
    result = _described(result, model, config_section(encoding, ignore))
    mark_parts([result])
    return result
