"""Warnings, where a merged model may not compute what the adapted one did."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tensorsmith.errors import some_of
from tensorsmith.models import embeddings, tokenizer
from tensorsmith.models.model import Model
from tensorsmith.transforms.lora.adapter import Adapter
from tensorsmith.transforms.lora.applying import is_narrow
from tensorsmith.transforms.lora.config import is_task_head
from tensorsmith.transforms.lora.names import Target
from tensorsmith.transforms.lora.placing import Placing
from tensorsmith.transforms.lora.settings import TASKS
from tensorsmith.transforms.lora.tying import architecture_of

# By model_type, the module that feeds a classifier of sequences. A base may lack it, and peft doesn't always save it.
_POOLERS = {"distilbert": "pre_classifier"} | dict.fromkeys(("bert", "albert", "deberta", "deberta-v2"), "pooler")


def about_weights(model: Model, adapter: Adapter, placing: Placing) -> Iterator[str]:
    unscaled = (each for each in adapter.modules if each.settings is None and "alpha" not in each.tensors)
    if any(each.address.part is None and "down" in each.tensors for each in unscaled):
        yield (
            f"{adapter.place} doesn't state its alpha, so alpha / rank is taken as 1. "
            f"If it was trained with another ratio, give that as --lora-scale."
        )
    config = model.components[0].config
    has_unknown_head = placing.tie is None and not adapter.task and architecture_of(config).endswith("ForMaskedLM")
    is_embedding_adapted = Target(embeddings.embedding_of(model) or "") in placing.modules
    if has_unknown_head and is_embedding_adapted and embeddings.is_tied(model, config):
        yield f"{adapter.place} changes the embedding, and so now the masked-word head too, which is tied to it."
    if names := [name for name, _, _ in placing.modules if name in model and is_narrow(model[name])]:
        yield f"{some_of(names)}: 8-bit floats would round the adapter away, so these become bfloat16."


def about_earlier_adapters(
    model: Model, base: Model, adapter: Adapter, placing: Placing, overwritten: Sequence[str]
) -> Iterator[str]:
    if overwritten:
        yield f"{adapter.place} replaces {some_of(overwritten)}, so what an earlier adapter did there is not kept."
    normalised = (target.name for target, module in placing.modules.items() if "magnitude" in module.tensors)
    if names := [name for name in normalised if model.get(name) is not base.get(name)]:
        yield (
            f"{adapter.place} is a DoRA, and takes the norms of {some_of(names)} with the earlier adapters in them. "
            f"That is right if it was trained on their merge. If it was trained on the base, give it first."
        )


def about_vocabulary(model: Model, merged: Model, adapter: Adapter) -> Iterator[str]:
    name, folder = embeddings.embedding_of(model), model.origin.folder
    if name is None or len(merged[name]) <= len(model[name]) or merged.tokenizer_folder:
        return
    if folder is not None and tokenizer.is_in(folder):
        yield (
            f"{adapter.place} grows the vocabulary from {len(model[name]):,} to {len(merged[name]):,} rows, and has no "
            f"tokenizer, so the base's is kept. If tokens were added, save their tokenizer in the adapter's folder."
        )


def about_task(merged: Model, adapter: Adapter) -> Iterator[str]:
    config = merged.components[0].config
    if adapter.task not in TASKS or not config.exists:
        return
    pooler = _POOLERS.get(str(config.content.get("model_type"))) if adapter.task == "SEQ_CLS" else None
    if not any(map(is_task_head, merged)):
        lacking = "head"
    elif pooler and not any(pooler in name.split(".") for name in merged):
        lacking = pooler
    else:
        return
    yield (
        f"{adapter.place} is for the task {adapter.task}, but neither it nor the base has the {lacking} that it was "
        f"trained with, so loading gives a random one, as it does in peft. Train with that in modules_to_save."
    )
