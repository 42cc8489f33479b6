"""The tokens that are put before and after every text, which is the work of tokenizer.json's post-processor."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from tensorsmith.models.config import Section
from tensorsmith.models.vocabulary.saved import Saved, expect, lacking


class Frame(NamedTuple):
    first: int | None = None
    last: int | None = None
    separates: bool = False  # two texts have a token between them, other than the first one's `last`


def frame_of(saved: Saved, roles: Mapping[str, int], warnings: list[str]) -> Frame:
    if saved.family == "Bert" or saved.source.path.name == "vocab.txt":
        return Frame(roles.get("cls"), roles.get("sep"))
    stated = _by_settings(saved, roles)
    if saved.document is None:
        return stated
    frames = [frame for frame in map(_by_step, saved.steps("post_processor")) if frame != Frame()]
    if len(frames) > 1:
        raise lacking("the post-processor", saved.outline["post_processor"])
    frame = frames[0] if frames else Frame()
    # In transformers 4, these two classes replaced the post-processor.
    for key, is_added in (("add_bos_token", frame.first is not None), ("add_eos_token", frame.last is not None)):
        if saved.family in ("Llama", "Gemma") and saved.setting(key, bool) not in (None, is_added):
            warnings.append(
                f"tokenizer_config.json and tokenizer.json disagree on {key}. It is {str(is_added).lower()}, as in "
                f"transformers 5. For version 4's, add --metadata tokenizer.ggml.{key}={str(not is_added).lower()}."
            )
    return frame


def _by_settings(saved: Saved, roles: Mapping[str, int]) -> Frame:
    adds_bos = saved.setting("add_bos_token", bool)
    if adds_bos is None:
        adds_bos = saved.family in ("Llama", "Gemma")
    adds_eos = saved.setting("add_eos_token", bool)
    return Frame(roles.get("bos") if adds_bos else None, roles.get("eos") if adds_eos else None)


def _by_step(step: Section) -> Frame:
    if step["type"] == "ByteLevel":  # which only adjusts offsets
        return Frame()
    if step["type"] in ("BertProcessing", "RobertaProcessing"):
        first, last = (expect(step[role][1], int, f"the id of {role}") for role in ("cls", "sep"))
        return Frame(first, last, separates=step["type"] == "RobertaProcessing")
    if step["type"] != "TemplateProcessing":
        raise lacking("the post-processor", step)
    runs = _runs(step, "single")
    if len(runs) != 2 or max(map(len, runs)) > 1:
        raise lacking("a way to put more than one token before or after a text, as in", step["single"])
    before, after = runs
    between = _runs(step, "pair")[1:-1]
    separates = bool(after and between) and len(between[0]) > 1 and between[0][1:] != before
    return Frame(next(iter(before), None), next(iter(after), None), separates)


def _runs(step: Section, template: str) -> list[list[int]]:
    """The ids before the first text, and those after each."""
    runs: list[list[int]] = [[]]
    for piece in step[template]:
        if "Sequence" in piece:
            runs.append([])
        else:
            ids = step["special_tokens"][piece["SpecialToken"]["id"]]["ids"]
            runs[-1] += [expect(id, int, "a special token's id") for id in ids]
    return runs


def post_processor(frame: Frame, tokens: list[str], *, is_bert: bool) -> Section:
    def special(id: int | None, type_id: int) -> list[Section]:
        return [] if id is None else [{"SpecialToken": {"id": tokens[id], "type_id": type_id}}]

    single = [*special(frame.first, 0), {"Sequence": {"id": "A", "type_id": 0}}, *special(frame.last, 0)]
    second = [{"Sequence": {"id": "B", "type_id": 1}}, *special(frame.last, 1)]
    between = frame.last if frame.separates else frame.first
    ids = [id for id in (frame.first, frame.last) if id is not None]
    return {
        "type": "TemplateProcessing",
        "single": single,
        "pair": [*single, *special(None if is_bert else between, 1), *second],
        "special_tokens": {tokens[id]: {"id": tokens[id], "ids": [id], "tokens": [tokens[id]]} for id in ids},
    }
