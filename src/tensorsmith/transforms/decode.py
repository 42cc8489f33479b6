"""Reading quantised and sparse tensors as plain ones.

This comes before selection, since a filter for a weight seldom matches its scales.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from tensorsmith.core.tensor import Tensor
from tensorsmith.dtype import DTYPES, DType
from tensorsmith.errors import ArgumentError, some_of
from tensorsmith.models.config import CONFIG_FILE, QUANTIZATION_KEYS, Section, sections
from tensorsmith.models.model import Component, Model
from tensorsmith.sources.deferred import rounded
from tensorsmith.sources.source import Tagged
from tensorsmith.storage.places import Place
from tensorsmith.transforms.parts import has_parts, settings_of

# Where torchao and ComfyUI describe the quantised weights.
_METADATA_KEYS = ("tensor_names", "_quantization_metadata")
_PLAIN_TO_TORCHAO = '{"_type": "Tensor"}'


def densified(model: Model, *, densify: bool) -> Model:
    """A sparse tensor reads as dense already. This allows writing it so."""

    def dense(tensor: Tensor) -> Tensor:
        is_sparse = tensor.source.tag == "sparse"
        return Tensor(Tagged(tensor.source, None), tensor.layout, tensor.name, tensor.history) if is_sparse else tensor

    return model.derive(zip(model, map(dense, model.values()), strict=True)) if densify else model


def _forget_quantization(content: Section) -> None:
    for _, section in sections(content):
        for key in QUANTIZATION_KEYS:
            section.pop(key, None)


def _refuse_settings(model: Model, component: Component, *, is_changed: bool) -> None:
    """What no one weight shows."""
    from tensorsmith.quantization.base import method_of
    from tensorsmith.quantization.finding import is_known

    settings = settings_of(component, model)
    if not is_changed and not is_known(method := method_of(settings)):
        raise ArgumentError(f"{model.where}the model is quantised with {method}, which tensorsmith doesn't decode")
    if settings.get("transform_config"):
        raise ArgumentError(
            f"{model.where}the model's weights were rotated before they were quantised (its transform_config), "
            f"which tensorsmith doesn't undo"
        )


def _in_dtype_of(component: Component, tensors: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    from tensorsmith.quantization.decoding import was_decoded

    stated = component.config.dtype
    dtype = DTYPES[stated if stated in ("float16", "bfloat16") else "float32"]
    for name, tensor in tensors.items():
        yield name, rounded(tensor, dtype) if was_decoded(tensor) else tensor


def _plain_metadata(model: Model, tensors: Mapping[str, Tensor]) -> dict[str, str]:
    """Without what described the quantised weights, under their names or their attributes'."""
    from tensorsmith.quantization.decoding import was_decoded

    def is_outdated(key: str) -> bool:
        owners = (key.rsplit(".", count)[0] for count in range(4))
        is_about_a_weight = any(owner in tensors and was_decoded(tensors[owner]) for owner in owners)
        return is_about_a_weight or key.rpartition(".")[2] in _METADATA_KEYS  # a pipeline's have a prefix

    entries = ((key, value) for key, value in model.metadata.items() if value != _PLAIN_TO_TORCHAO)
    return {key: value for key, value in entries if value in tensors or not is_outdated(key)}


def _with_version_warning(model: Model, component: Component) -> Model:
    stored = model.tensors_of(component)
    parts = ((name, tensor.source.part) for name, tensor in stored.items() if name.endswith("qweight"))
    names = [name for name, part in parts if part and part.scheme.label.startswith("GPTQ int")]
    if not names or settings_of(component, model):
        return model
    return model.with_warning(
        f"{some_of(names)}: no config says how GPTQ stored the zero points, so the usual way is assumed. "
        f"For a gptq_v2 checkpoint that gives wrong weights: give the model's whole folder."
    )


def dequantized(
    model: Model, *, dequantize: bool, lora: Sequence[Place], quantize: str | None, dtype: DType | None
) -> Model:
    """To float32. On the way to a merge or another scheme, and unless a dtype is given, to the config's dtype."""
    if not dequantize and not lora:
        return model
    plain = with_plain_weights(model, in_stated_dtype=bool(quantize or lora) and not dtype)
    return _with_config_warning(plain) if dequantize and not quantize else plain


def _with_config_warning(model: Model) -> Model:
    """Some methods quantise plain weights as they are loaded, so such a config is kept."""
    for component in model.components:
        if component.origin.folder and (keys := list(component.config.quantization_sections)):
            model = model.with_warning(
                f"{component.path_of(CONFIG_FILE)} describes quantised weights, but there are none to decode. "
                f"If they were decoded earlier, they will load wrongly until you remove its key {keys[0]}."
            )
    return model


def with_plain_weights(model: Model, *, in_stated_dtype: bool) -> Model:
    from tensorsmith.models import experts
    from tensorsmith.quantization.decoding import decoded

    tensors: dict[str, Tensor] = {}
    components, notes = list[Component](), list[str]()
    for component in model.components:
        stored = model.tensors_of(component)
        result = decoded(stored)
        _refuse_settings(model, component, is_changed=result.is_changed)
        plain: Mapping[str, Tensor] = result.tensors
        if result.is_changed:
            model = _with_version_warning(model, component)
            plain = experts.as_plain(plain, str(component.config.content.get("model_type")), stored)
            plain = dict(_in_dtype_of(component, plain)) if in_stated_dtype else plain
            component = component.edited(_forget_quantization)._replace(is_decoded=True)
        tensors.update(plain)
        notes += result.notes
        components.append(component)
    metadata = _plain_metadata(model, tensors) if has_parts(model) else model.metadata
    return _with_layout_warning(model.derive(tensors.items(), metadata, notes=notes).with_components(components))


def _with_layout_warning(model: Model) -> Model:
    if model.metadata.get("format") != "mlx":
        return model
    names = [name for name in model if ".switch_mlp." in name]
    if not names:
        return model
    return model.with_warning(f"{some_of(names)}: these keep MLX's layout of experts, which only MLX loads.")
