"""A tokenizer's files, as transformers saves them."""

from __future__ import annotations

import io
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import TypeVar

from tensorsmith.base import limits
from tensorsmith.base.scope import Scope
from tensorsmith.errors import ArgumentError
from tensorsmith.formats.base import Input, parsing
from tensorsmith.models import tokenizer
from tensorsmith.models.config import Section
from tensorsmith.models.tokenizer_json import TokenizerJson, read_bytes
from tensorsmith.storage.places import Place

T = TypeVar("T")

SETTINGS_FILE = "tokenizer_config.json"
_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt")  # by preference
# The class that transformers takes when the files name none.
_FAMILIES = {
    "bert": "Bert", "gpt2": "GPT2", "llama": "Llama", "mistral": "Llama", "mixtral": "Llama", "phi3": "Llama",
    "gemma2": "Gemma", "gemma3": "Gemma", "gemma3_text": "Gemma", "qwen2": "Qwen2", "qwen3": "Qwen2",
    "qwen3_moe": "Qwen2",
}  # fmt: skip
_TYPE_NAMES = {bool: "true or false", int: "a whole number", str: "text", list: "a list", dict: "an object"}


@contextmanager
def reading(file: Input) -> Iterator[None]:
    """Like `parsing`, but a refusal is not taken for damage."""
    refusal = None
    with parsing(file.path):
        try:
            yield
        except ArgumentError as error:
            refusal = error
        except ValueError as error:
            if type(error) is not ValueError:
                raise
            raise file.error(f"it is damaged: {error!s:.300}") from None
    if refusal is not None:
        raise refusal


def expect(value: object, kind: type[T], what: str) -> T:
    if not isinstance(value, kind) or (kind is int and isinstance(value, bool)):
        raise ValueError(f"{what} must be {_TYPE_NAMES[kind]}, not {value!r:.60}")
    if isinstance(value, str):
        value.encode()  # JSON can spell half of a surrogate pair, which UTF-8 can't
    return value


def read_text(file: Input) -> str:
    with reading(file):
        return io.TextIOWrapper(io.BytesIO(read_bytes(file)), "utf-8-sig").read()


def read_lines(file: Input, *, steps_each: int) -> list[str]:
    text = read_text(file)
    limits.STEPS.check(steps_each * text.count("\n"), file.path)
    return text.removesuffix("\n").split("\n")


def read_object(file: Input | None) -> Section:
    """Empty if there is no file."""
    if file is None:
        return {}
    with reading(file):
        return expect(file.json(), dict, "its content")


def lacking(what: str, *parts: object) -> ArgumentError:
    """The refusal of something that llama.cpp would do differently. `parts` are from tokenizer.json."""
    shown = "".join(f" {json.dumps(part, ensure_ascii=False):.600}" for part in parts)
    return ArgumentError(f"llama.cpp would give other tokens than transformers, since it lacks {what}{shown}.")


class Saved:
    """The tokenizer is that of the first folder. Of the last folder's files, it keeps those that stay true."""

    def __init__(self, folders: Sequence[Place], scope: Scope, config: Section) -> None:
        own, self.model_folder = Input(folders[0], scope), Input(folders[-1], scope)
        self.config = config
        self.model_type = str(config.get("model_type"))
        inherited = (name for name in self.model_folder.names if name not in tokenizer.SETTINGS)
        self.files = {name: Input(self.model_folder.path / name, scope) for name in inherited}
        self.files |= {name: Input(own.path / name, scope) for name in own.names}
        self.source = self._vocabulary_file(own)
        self.settings = read_object(self.files.get(SETTINGS_FILE))

    def _vocabulary_file(self, own: Input) -> Input:
        if name := next((name for name in _VOCABULARY_FILES if name in own.names), None):
            return self.files[name]
        others = tokenizer.original_files(own)
        found = f"only {others[0]}, which can't be converted as it is" if others else "none"
        raise ArgumentError(
            f"llama.cpp needs the model's tokenizer, and {own.path} has {found}. Copy tokenizer.json and "
            f"tokenizer_config.json there from the original model, or save them there with transformers: "
            f"AutoTokenizer.from_pretrained(ORIGINAL).save_pretrained(FOLDER)."
        )

    @cached_property
    def document(self) -> TokenizerJson | None:
        return TokenizerJson(self.source) if self.source.path.name == "tokenizer.json" else None

    @cached_property
    def outline(self) -> Section:
        """tokenizer.json without its vocabulary and merges. Empty if there is no such file."""
        return {} if self.document is None else expect(self.document.outline, dict, "its content")

    def steps(self, part: str) -> list[Section]:
        """Those of tokenizer.json's normalizer, pre_tokenizer or post_processor, with Sequences undone."""
        return list(_flattened(self.outline.get(part), part))

    def setting(self, key: str, kind: type[T]) -> T | None:
        if self.settings.get(key) is None:
            return None
        with reading(self.files[SETTINGS_FILE]):
            return expect(self.settings[key], kind, key)

    @cached_property
    def family(self) -> str:
        """The name of its class in transformers, such as `Llama` for LlamaTokenizerFast."""
        stated = self.setting("tokenizer_class", str) or self.config.get("tokenizer_class")
        if not stated:
            return _FAMILIES.get(self.model_type, "PreTrained")
        return str(stated).removesuffix("Fast").removesuffix("Tokenizer")

    def unknown_class(self) -> ArgumentError:
        return ArgumentError(
            f"{self.source.path.name} doesn't say how text is split, and the rules of {self.family}Tokenizer aren't "
            f"known. Add the model's tokenizer.json, which transformers writes with save_pretrained."
        )


def _flattened(step: object, part: str) -> Iterator[Section]:
    if step is None:
        return
    content = expect(step, dict, part)
    if expect(content.get("type"), str, f"the type of {part}") != "Sequence":
        yield content
        return
    inner = next((value for key, value in content.items() if key != "type"), None)
    for each in expect(inner, list, f"the steps of {part}"):
        yield from _flattened(each, part)
