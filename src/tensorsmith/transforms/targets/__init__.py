"""--target: giving a model the names, layouts and metadata that a runtime expects, unless it has them.

The way from llama.cpp is the first step, and the way to it the last, so adapters and selection see transformers' names.
"""

from __future__ import annotations

from collections.abc import Sequence

from tensorsmith.dtype import DType
from tensorsmith.errors import ArgumentError
from tensorsmith.models.model import Model
from tensorsmith.transforms.config import with_config

LLAMA_CPP, TRANSFORMERS = TARGETS = ("llama.cpp", "transformers")


def _is_llama_cpps(model: Model) -> bool:
    from tensorsmith.formats.gguf import llama_cpp

    return llama_cpp.is_model(model)


def for_transformers(model: Model, *, target: str | None) -> Model:
    if target != TRANSFORMERS or model.components[0].config.is_made:
        return model
    if _is_llama_cpps(model):
        from tensorsmith.transforms.targets.to_transformers import imported

        return imported(model)
    if model.format == "gguf":
        return model.with_warning("this GGUF file is no model of llama.cpp's, so it gives no config or tokenizer.")
    return model


def for_llama_cpp(
    model: Model,
    *,
    target: str | None,
    dtype: DType | None,
    config: Sequence[tuple[str, str]],
    include: Sequence[str],
    exclude: Sequence[str],
) -> Model:
    """`config` is applied here, since GGUF has none."""
    if target != LLAMA_CPP:
        return model
    if _is_llama_cpps(model):
        if config:
            raise ArgumentError(f"{model.where}this model is llama.cpp's already, and has no config. Use --metadata.")
        return model
    from tensorsmith.transforms.targets.to_llama_cpp import exported

    model = with_config(model, config=config)
    return exported(model, has_dtype=dtype is not None, is_selected=bool(include or exclude))


def with_output_config(model: Model, *, target: str | None, config: Sequence[tuple[str, str]]) -> Model:
    return model if target == LLAMA_CPP else with_config(model, config=config)


def refuse_format(target: str | None, format: str) -> None:
    if target == LLAMA_CPP and format != "gguf":
        raise ArgumentError(f"llama.cpp loads GGUF, and not {format}. Give the destination the extension .gguf.")
    if target == TRANSFORMERS and format == "gguf":
        raise ArgumentError("--target transformers gives a model folder. End the destination with '/'.")


# The two sides of a comparison


def are_for_different_runtimes(a: Model, b: Model) -> bool:
    """Whether just one is a GGUF model that has a way back, and they have no name in common."""
    files = [side for side in (a, b) if side.format == "gguf" and _is_llama_cpps(side)]
    if len(files) != 1 or any(name in b for name in a):
        return False
    from tensorsmith.models.architectures import has_way_back

    return has_way_back(files[0].metadata)


def spelled_alike(a: Model, b: Model) -> list[Model]:
    """A model that has come back from GGUF takes the other's spelling of its names, such as a prefix."""
    is_a_made, is_b_made = (side.components[0].config.is_made for side in (a, b))
    if is_a_made == is_b_made:
        return [a, b]
    from tensorsmith.transforms.targets.to_transformers import paired

    return paired(a, b) if is_a_made else paired(b, a)[::-1]
