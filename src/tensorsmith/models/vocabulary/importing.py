"""From GGUF metadata to a tokenizer's files."""

from __future__ import annotations

import io
import json
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from itertools import islice
from typing import Any, NamedTuple, Protocol

from tensorsmith.formats.base import parsing
from tensorsmith.formats.gguf.keys import ARCHITECTURE
from tensorsmith.models.config import Section
from tensorsmith.models.vocabulary import added, byte_level, chat, framing, roles, sentencepiece, wordpiece
from tensorsmith.models.vocabulary.framing import Frame
from tensorsmith.models.vocabulary.saved import SETTINGS_FILE
from tensorsmith.models.vocabulary.stored import Stored, UnrestorableError
from tensorsmith.models.vocabulary.tokens import AddedToken, Pipeline

_BATCH = 4096


class Imported(NamedTuple):
    files: dict[str, Callable[[], bytes]]  # by name. Each is made only when it is written
    warnings: list[str]


class _Kind(Protocol):
    MODEL: str

    def check(self, stored: Stored) -> list[str]:
        """Raise UnrestorableError, or give warnings. No long entry is read."""

    def adds_bos(self, stored: Stored) -> bool:
        """What llama.cpp does if the file doesn't say."""

    def spellings(self, stored: Stored) -> list[str]:
        """The tokens as transformers has them."""

    def pipeline(self, stored: Stored, tokens: list[str]) -> Pipeline: ...


_KINDS: tuple[_Kind, ...] = (byte_level, sentencepiece, wordpiece)


def from_gguf(metadata: Mapping[str, str]) -> Imported:
    stored = Stored(metadata)
    try:
        kind = _kind_of(stored)
        stored.require("tokens", "string[]")
        if stored.text("token_type") is not None:
            stored.require("token_type", "int32[]", for_each_token=True)
        warnings = kind.check(stored)
    except UnrestorableError as reason:
        return Imported({}, [f"there is no tokenizer in the output, as {reason}. Copy the original model's there."])
    if stored.extras is None:
        warnings.append(
            "GGUF holds neither a tokenizer's normalizer nor how its added tokens treat white space, so those are "
            "as llama.cpp has them, or as is usual for the kind."
        )
    makers = {"tokenizer.json": _Restored.tokenizer_json, SETTINGS_FILE: _Restored.settings}
    files: dict[str, Callable[[], bytes]] = {
        name: partial(_made, make, metadata, kind) for name, make in makers.items()
    }
    files |= {path: partial(str.encode, text, errors="replace") for path, text in chat.files(metadata).items()}
    return Imported(files, warnings)


def _kind_of(stored: Stored) -> _Kind:
    name = stored.text("model")
    if kind := next((each for each in _KINDS if name == each.MODEL), None):
        return kind
    is_absent = name in (None, "none", "no_vocab")
    raise UnrestorableError("the file has none" if is_absent else f"the kind {name!r} isn't known")


def _made(make: Callable[[_Restored], bytes], metadata: Mapping[str, str], kind: _Kind) -> bytes:
    """Each file reads the tokens anew, so that they aren't in memory while the weights are written."""
    with parsing("the tokenizer in the GGUF metadata"):
        return make(_Restored(Stored(metadata), kind))


class _Restored:
    def __init__(self, stored: Stored, kind: _Kind) -> None:
        self._stored, self._kind, self._is_bert = stored, kind, kind is wordpiece
        self._tokens = kind.spellings(stored)
        self._added = added.restored(stored, self._tokens)
        self._roles = roles.restored(stored, self._tokens, is_bert=self._is_bert)
        for id in self._roles.values():
            token = self._tokens[id]
            if id not in self._added and len(token) > 2 and token[0] + token[-1] in ("<>", "[]"):
                self._added[id] = AddedToken(token, special=True)  # early converters typed every token as normal

    def _frame(self) -> Frame:
        stored, ids = self._stored, self._roles
        if self._is_bert:
            return Frame(ids.get("cls"), ids.get("sep"))
        first = ids.get("bos") if stored.flag("add_bos_token", self._kind.adds_bos(stored)) else None
        last = ids.get("eos") if stored.flag("add_eos_token", False) else None
        return Frame(first, last, stored.flag("add_sep_token", False))

    def tokenizer_json(self) -> bytes:
        """Added tokens are in the model's vocabulary too, which is what fixes their ids."""
        tokens = self._tokens
        pipeline = self._kind.pipeline(self._stored, tokens)
        outline = {
            "version": "1.0",
            "truncation": None,
            "padding": None,
            "added_tokens": [{"id": id, **token._asdict()} for id, token in sorted(self._added.items())],
            "normalizer": pipeline.normalizer,
            "pre_tokenizer": pipeline.pre_tokenizer,
            "post_processor": framing.post_processor(self._frame(), tokens, is_bert=self._is_bert),
            "decoder": pipeline.decoder,
            "model": pipeline.model,
        }
        out = io.BytesIO()
        out.write(_json(outline).removesuffix(b"}}"))
        _write_long(out, "vocab", ((token, id) for id, token in enumerate(tokens)), dict)
        if pipeline.merges is not None:
            _write_long(out, "merges", pipeline.merges, list)
        out.write(b"}}\n")
        return out.getvalue()

    def _class_name(self) -> str:
        """The general class takes tokenizer.json as it is. Under transformers 5, a model's own class rebuilds it."""
        if self._is_bert:
            return "BertTokenizer"
        was_gpt2 = (self._stored.extras or {}).get("is_gpt2_class")  # which then splits as it did for the original
        return "GPT2Tokenizer" if was_gpt2 else "PreTrainedTokenizerFast"

    def settings(self) -> bytes:
        frame, metadata = self._frame(), self._stored.metadata
        content: Section = {"tokenizer_class": self._class_name()}
        if not self._is_bert:  # or a class would add tokens of its own
            content |= dict.fromkeys(("bos_token", "eos_token", "unk_token", "pad_token"))
        # To name an ordinary token would make it special, and so change how text is cut.
        content |= {f"{role}_token": self._tokens[id] for role, id in self._roles.items() if id in self._added}
        if self._is_bert:
            content["do_lower_case"] = True
        else:
            content |= {"add_bos_token": frame.first is not None, "add_eos_token": frame.last is not None}
            content |= {"model_input_names": ["input_ids", "attention_mask"], "clean_up_tokenization_spaces": False}
        context = metadata.get(f"{metadata.get(ARCHITECTURE)}.context_length", "")
        if context.isdecimal():
            content["model_max_length"] = int(context)
        return _json(content, indent=2) + b"\n"


def _json(content: object, indent: int | None = None) -> bytes:
    return json.dumps(content, ensure_ascii=False, indent=indent).encode()


def _write_long(out: io.BytesIO, key: str, items: Iterable[Any], container: Callable[[Any], object]) -> None:
    """One more member of an open object, made a batch at a time."""
    brackets = _json(container(()))
    out.write(f',\n"{key}": '.encode() + brackets[:1])
    rest, separator = iter(items), b""
    while batch := container(islice(rest, _BATCH)):
        out.write(separator + _json(batch)[1:-1])
        separator = b",\n"
    out.write(brackets[1:])
