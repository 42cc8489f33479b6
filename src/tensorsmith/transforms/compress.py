"""Quantising a model's linear layers to compressed-tensors, which vLLM and transformers load."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial

from tensorsmith.core.tensor import Tensor
from tensorsmith.dtype import DTYPES, DType
from tensorsmith.errors import ArgumentError, some_of
from tensorsmith.models.config import Section
from tensorsmith.models.model import Model
from tensorsmith.quantization import layers, loaders
from tensorsmith.quantization.encoding import ENCODINGS, Encoding, config_section, encoded, global_scale, misfit
from tensorsmith.sources.deferred import deferred_cast
from tensorsmith.sources.view import View, after_step
from tensorsmith.transforms.linear_layers import Choice, chosen
from tensorsmith.transforms.parts import mark_parts

_WORKING_DTYPES = ("float16", "bfloat16", "float32")


def _refuse_unfit(model: Model, model_type: str, scheme: str, dtype: DType | None) -> None:
    weights = model.components[0].weights
    is_diffusers = (weights and weights.is_diffusers) or model.components[0].config.library == "diffusers"
    if model.is_pipeline or is_diffusers:
        raise ArgumentError(
            f"{model.where}diffusers doesn't load compressed-tensors, which --quantize {scheme} writes. "
            f"To quantise a text encoder or another transformers model in the folder, take it alone with --root."
        )
    if weights and weights.is_adapter:
        raise ArgumentError(f"{model.where}peft loads no quantised adapter. Quantise its base, or the merged model.")
    if unfit := loaders.UNFIT_TYPES.get(model_type):
        raise ArgumentError(f"{model.where}{model_type} has {unfit}, which compressed-tensors can't hold")
    if dtype is not None and dtype.name not in _WORKING_DTYPES:
        raise ArgumentError(f"with --quantize {scheme}, --dtype is that of the scales and the rest: bf16, fp16 or fp32")


def _loaded_dtype(choice: Choice) -> str:
    stated = choice.model.components[0].config.dtype
    return str(stated or next(iter(choice.weights.values())).dtype.name)


def _loading_problems(choice: Choice, model_type: str, scheme: str) -> Iterator[str]:
    """These are limits of transformers. The files are right, and another runtime may serve them."""
    limits = list(loaders.limits(model_type, choice.weights, choice.kept))
    if broken := next((limit for limit in limits if scheme not in limit.schemes), None):
        others = [each for each in ENCODINGS if all(each in limit.schemes for limit in limits)]
        yield (
            f"transformers can't load {broken.subject} in {scheme}: it fails, or gives wrong outputs. "
            f"Unless the model is for vLLM alone, use --quantize {' or '.join(others)}."
        )
    if model_type and loaders.needs_bfloat16(scheme) and (dtype := _loaded_dtype(choice)) != "bfloat16":
        yield f"transformers runs {scheme} only in bfloat16, and this model is in {dtype}. Add --dtype bf16."


def _misfits(encoding: Encoding, weights: Mapping[str, Tensor]) -> dict[str, str]:
    """The weights that it can't hold, each with a clause that says why."""
    problems = {shape: misfit(encoding, shape) for shape in {tensor.shape for tensor in weights.values()}}
    return {
        f"{module}.weight": f"'{module}.weight' has the shape {list(tensor.shape)}, and {problem}"
        for module, tensor in weights.items()
        if (problem := problems[tensor.shape])
    }


def _options_to_keep(names: Iterable[str]) -> str:
    globs = {"*." + ".".join(name.split(".")[-2:]) if name.count(".") > 1 else name for name in names}
    return " ".join(f"--keep-dtype '{glob}'" for glob in sorted(globs))


def _fitted(choice: Choice, scheme: str) -> Encoding:
    """The scheme's encoding, or the first with narrower groups that holds every weight."""
    usual = ENCODINGS[scheme]
    narrower = [usual._replace(block=(1, group)) for group in usual.narrower_groups]
    for encoding in (usual, *narrower):
        if not (misfits := _misfits(encoding, choice.weights)):
            return encoding
    raise ArgumentError(
        f"{choice.model.where}{scheme} can't hold {some_of(list(misfits))}: {next(iter(misfits.values()))}. "
        f"Use fp8, which holds any width, or keep those layers: {_options_to_keep(misfits)}"
    )


def _warnings(weights: Mapping[str, Tensor], scheme: str, encoding: Encoding) -> Iterator[str]:
    height, group = encoding.block
    if encoding != ENCODINGS[scheme]:
        problem = next(iter(_misfits(ENCODINGS[scheme], weights).values()))
        yield f"{scheme} uses groups of {group} here, since {problem}."
    ragged = (module for module, tensor in weights.items() if len(tensor) % height)
    if inner := [module for module in ragged if module != layers.fused_with(module, weights)[-1]]:
        yield (
            f"vLLM won't serve this model: it fuses {some_of(inner)} with the next layer, and their rows are no "
            f"multiple of {height}, so a block would span both. Use --quantize fp8."
        )


def _in_working_dtype(tensor: Tensor) -> Tensor:
    if tensor.dtype.name in _WORKING_DTYPES:
        return tensor
    return deferred_cast(tensor, DTYPES["float32" if tensor.itemsize > 4 else "bfloat16"])


def _global_scales(weights: Mapping[str, Tensor]) -> dict[str, View]:
    scales: dict[str, View] = {}
    for module in weights:
        if module not in scales:
            fused = layers.fused_with(module, weights)
            scales |= dict.fromkeys(fused, global_scale([weights[each] for each in fused]))
    return scales


def _tensors(choice: Choice, scheme: str, encoding: Encoding) -> Iterator[tuple[str, Tensor]]:
    model = choice.model
    weights = {module: _in_working_dtype(tensor) for module, tensor in choice.weights.items()}
    global_scales = _global_scales(weights) if encoding.has_global_scale else {}
    histories: dict[tuple[str, ...], tuple[str, ...]] = {}  # shared
    for name, tensor in model.items():
        module = name.removesuffix(".weight") if name.endswith(".weight") else ""
        if module not in weights:
            reason = choice.kept.get(module)
            yield name, after_step(tensor, f"kept: {reason}", tensor) if reason else tensor
            continue
        history = histories.setdefault(tensor.history, (*tensor.history, f"quantised to {scheme}"))
        for suffix, part in encoded(weights[module], encoding, global_scales.get(module)).items():
            key = f"{module}.{suffix}"
            if key != name and key in model:
                raise ArgumentError(f"{model.where}quantising {name!r} would replace {key!r}. Exclude or rename that.")
            yield key, Tensor(part.source, part.layout, key, history)


def _state(section: Section, content: Section) -> None:
    content["quantization_config"] = section


def _with_section(model: Model, section: Section) -> Model:
    (component,) = model.without_stray_config().components
    return model.with_components([component.edited(partial(_state, section))])


def _forget_replaced(model: Model, before: Model) -> None:
    """The config now describes a weight's parts. One that already disagreed with it is still warned of."""
    if before.described is None:
        return
    agreed = (name for name, shape in before.described.items() if name in before and before[name].shape == shape)
    replaced = {name for name in agreed if name not in model}
    model.described = {name: shape for name, shape in before.described.items() if name not in replaced}


def compressed(model: Model, scheme: str, keep_dtype: Sequence[str], dtype: DType | None) -> Model:
    config = model.components[0].config.content
    model_type = str(config.get("model_type") or "")
    _refuse_unfit(model, model_type, scheme, dtype)
    choice = chosen(model, model_type, keep_dtype)
    encoding = _fitted(choice, scheme)
    result = choice.model.derive(_tensors(choice, scheme, encoding))
    for warning in (*_loading_problems(choice, model_type, scheme), *_warnings(choice.weights, scheme, encoding)):
        result = result.with_warning(warning)
    ignore = layers.ignore_list(choice.kept, is_composite="text_config" in config)
    result = _with_section(result, config_section(encoding, ignore))
    _forget_replaced(result, model)
    mark_parts([result])
    return result
