"""What a config must say once an adapter has resized a vocabulary, or has brought a head for a task."""

from __future__ import annotations

import re
from collections.abc import Mapping
from functools import partial

from tensorsmith.core.tensor import Tensor
from tensorsmith.errors import ArgumentError
from tensorsmith.models import embeddings
from tensorsmith.models.config import Section, sections
from tensorsmith.models.model import Component
from tensorsmith.transforms.lora.adapter import Adapter
from tensorsmith.transforms.lora.settings import TASKS
from tensorsmith.transforms.lora.tying import architecture_of

_FAMILIES = {"gemma3_text": "Gemma3Text"}  # by model_type, where the classes for tasks have another name
_OTHER_CLASSIFIERS = ("ImageClassification", "AudioClassification", "VideoClassification")  # peft has no task for them
_TASK_HEAD = r"(.*\.)?(classifier|pre_classifier|classification_head|score|qa_outputs|pooler)\..*"
_LABELS = r"(.*\.)?(classifier(\.out_proj|\.1)?|classification_head\.out_proj|score)\.weight"
_HEAD_BIAS = r"(.*\.)?(lm_head|predictions)\.bias"  # BERT's and RoBERTa's, above the module with the weight


def is_task_head(name: str) -> bool:
    return bool(re.fullmatch(_TASK_HEAD, name))


def has_a_row_for_each_token(name: str) -> bool:
    weight = re.sub(r"\.bias$", ".weight", name)
    return embeddings.is_embedding(name) or embeddings.is_head(weight) or bool(re.fullmatch(_HEAD_BIAS, name))


def _resize_vocabulary(old: int, new: int, content: Section) -> None:
    for _, section in sections(content):
        if section.get("vocab_size") == old:
            section["vocab_size"] = new


def _number_labels(count: int, content: Section) -> None:
    """Their names are not in the adapter."""
    if len(content.get("id2label") or range(2)) != count:
        content["id2label"] = {str(number): f"LABEL_{number}" for number in range(count)}
        content["label2id"] = {f"LABEL_{number}": number for number in range(count)}
        content.pop("num_labels", None)


def _name_architecture(name: str, content: Section) -> None:
    content["architectures"] = [name]


def _with_vocabulary(
    component: Component, before: Mapping[str, Tensor], after: Mapping[str, Tensor], adapter: Adapter
) -> Component:
    embedding = embeddings.embedding_of(before)
    if embedding is None:
        return component
    old = len(before[embedding])
    names = (name for name in after if name not in before or before[name].shape[:1] == (old,))
    lengths = {name: len(after[name]) for name in names if has_a_row_for_each_token(name)}
    new = lengths[embedding]
    if other := next((name for name in lengths if lengths[name] != new), None):
        raise ArgumentError(
            f"{adapter.place}: it resizes the vocabulary, but only in part: {embedding!r} would have {new:,} rows, "
            f"and {other!r} {lengths[other]:,}. Merge it into the resized model that it was trained on."
        )
    return component if new == old else component.edited(partial(_resize_vocabulary, old, new))


def _with_task(component: Component, adapter: Adapter) -> Component:
    heads = [each for each in adapter.replacements if is_task_head(each.address.path)]
    if counts := [len(each.tensor) for each in heads if re.fullmatch(_LABELS, each.address.path)]:
        component = component.edited(partial(_number_labels, counts[0]))
    architecture = architecture_of(component.config)
    if not (heads and architecture) or adapter.task not in TASKS or architecture.endswith(_OTHER_CLASSIFIERS):
        return component
    family = re.sub(r"(For[A-Z]\w*|LMHeadModel|Model)$", "", architecture)
    family = _FAMILIES.get(str(component.config.content.get("model_type")), family)
    return component.edited(partial(_name_architecture, family + TASKS[adapter.task]))


def followed(
    component: Component, before: Mapping[str, Tensor], after: Mapping[str, Tensor], adapter: Adapter
) -> Component:
    if not adapter.replacements or not component.config.exists:
        return component
    return _with_task(_with_vocabulary(component, before, after, adapter), adapter)
