"""A component's config.json: read at most once, when it is first needed, and edited by transforms."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from copy import copy, deepcopy
from functools import cache, cached_property
from typing import Any, TypeAlias

from tensorsmith.base.scope import Scope
from tensorsmith.errors import FormatError
from tensorsmith.formats.base import Input
from tensorsmith.storage.places import Place

Section: TypeAlias = dict[str, Any]
Edit: TypeAlias = Callable[[Section], None]  # changes the content in place

CONFIG_FILE = "config.json"
_KIND_KEYS = {"transformers": "model_type", "diffusers": "_class_name", "peft": "peft_type"}  # which say what to build
QUANTIZATION_KEYS = ("quantization_config", "compression_config", "quantization")
# Where ModelOpt, AutoGPTQ and AutoAWQ keep those settings instead.
SETTINGS_FILES = ("hf_quant_config.json", "quantize_config.json", "quant_config.json")
# All that describes the quantisation, and so is untrue of a decoded model.
QUANTIZATION_FILES = (*SETTINGS_FILES, "quantization_config.json", "quanto_qmap.json", "quantization_map.json")
GENERATION_FILE = "generation_config.json"
WEIGHTS_KEY = "transformers_weights"  # names the file to load, in place of the usual ones
LAYER_COUNT_KEYS = (
    "num_hidden_layers", "num_layers", "n_layer", "n_layers", "depth", "encoder_layers", "decoder_layers",
    "num_encoder_layers", "num_decoder_layers", "num_single_layers",
)  # fmt: skip
PER_LAYER_KEYS = ("layer_types", "mlp_layer_types", "layers_block_type", "no_rope_layers")  # lists


def _read(file: Place | None, scope: Scope) -> Section:
    if file is None:
        return {}
    with Scope() as spare:  # a model that is loaded into memory outlives its files' scope
        source = Input(file, scope if scope.is_open else spare)
        if not source.exists:
            return {}
        content = source.json()
        if not isinstance(content, dict):
            raise source.error("a config must be a JSON object")
        return content


class Config:
    """A value: an edit gives a new one. The file is opened in `scope`, where jobs check its version."""

    def __init__(self, file: Place | None, scope: Scope) -> None:
        self.file = file
        self.keys_set: tuple[str, ...] = ()  # by the user
        self._stored = cache(lambda: _read(file, scope))  # shared with every edited copy
        self._edits: tuple[Edit, ...] = ()
        self.is_made = False  # from a GGUF file's metadata, and so in no file

    @classmethod
    def made(cls, content: Section, scope: Scope) -> Config:
        config = cls(None, scope)
        config._stored, config.is_made = cache(lambda: content), True
        return config

    @property
    def exists(self) -> bool:
        return self.is_made or (self.file is not None and Input(self.file, Scope()).exists)

    @property
    def original(self) -> Section:
        return self._stored()

    @property
    def is_edited(self) -> bool:
        return bool(self._edits) and self.content != self.original

    def mentions(self, key: str) -> bool:
        """False for a damaged file too, which can still be copied as it is."""
        try:
            return key in self.content
        except FormatError:
            return False

    @cached_property
    def content(self) -> Section:
        content = deepcopy(self.original)
        for edit in self._edits:
            edit(content)
        return content

    def value(self, key: str) -> Any:
        """The first that it or one of its parts' configs has."""
        return next((section[key] for _, section in sections(self.content) if section.get(key) is not None), None)

    @property
    def library(self) -> str | None:
        """The one that can tell from it what kind of model to build."""
        return next((library for library, key in _KIND_KEYS.items() if self.mentions(key)), None)

    @property
    def kind(self) -> Any:
        return self.library and self.content[_KIND_KEYS[self.library]]

    @property
    def quantization_sections(self) -> dict[str, Section]:
        """Its own and its parts', by their dotted keys."""
        found = ((path + key, each.get(key)) for path, each in sections(self.content) for key in QUANTIZATION_KEYS)
        return {key: section for key, section in found if section and isinstance(section, dict)}

    @property
    def quantization(self) -> Section:
        """The first of those sections. Empty if it has none."""
        return dict(next(iter(self.quantization_sections.values()), {}))

    @property
    def dtype(self) -> Any:
        """As transformers 5 or 4 states it. None if neither does."""
        return self.value("dtype") or self.value("torch_dtype")

    def edited(self, edit: Edit, keys_set: tuple[str, ...] = ()) -> Config:
        config = copy(self)
        vars(config).pop("content", None)
        config._edits = (*self._edits, edit)
        config.keys_set = (*self.keys_set, *keys_set)
        return config


def sections(content: Section, path: str = "") -> Iterator[tuple[str, Section]]:
    """The content and each object inside it, with the start of its keys' dotted paths.

    A composite model has a config for each of its parts.
    """
    yield path, content
    for key, value in list(content.items()):
        if isinstance(value, dict) and key not in QUANTIZATION_KEYS:
            yield from sections(value, f"{path}{key}.")
