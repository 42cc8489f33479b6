"""The names under which transformers, diffusers and peft look for weights."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable
from typing import NamedTuple

from tensorsmith.formats import partial
from tensorsmith.formats.names import INDEX, WEIGHTS, is_training_state, uncompressed

ADAPTER_CONFIG = "adapter_config.json"
# In the order in which a folder's files are preferred.
STEMS = ("model", "pytorch_model", "diffusion_pytorch_model", "adapter_model")
_STEM = "|".join(STEMS)
_FILE = rf"(?P<stem>{_STEM})(\.(?P<variant>[\w-]+))?\.(?P<kind>safetensors|bin)"
# Old versions of diffusers put the variant before `index`.
_INDEX = rf"(?P<stem>{_STEM})\.(?P<kind>safetensors|bin)(\.index)?(\.(?!index)(?P<variant>[\w-]+))?(\.index)?\.json"
# Any other word in that place, as in `model.epoch3.safetensors`, is a variant only if it is asked for.
_USUAL_VARIANT = r"(fp|bf|int)\d+[\w-]*|(non?[_-]?)?ema[\w-]*"
_SET_NUMBERS = r"(\.safetensors)?[-_.]?\*[-_]of[-_]\d+"


class WeightsName(NamedTuple):
    stem: str = "model"
    variant: str | None = None

    @property
    def is_adapter(self) -> bool:
        return self.stem == ADAPTER_WEIGHTS.stem

    @property
    def is_diffusers(self) -> bool:
        return self.stem == DIFFUSERS_WEIGHTS.stem

    @property
    def has_usual_variant(self) -> bool:
        return self.variant is not None and bool(re.fullmatch(_USUAL_VARIANT, self.variant))

    @property
    def _written_stem(self) -> str:
        return "model" if self.stem == "pytorch_model" else self.stem

    @property
    def _dotted_variant(self) -> str:
        return f".{self.variant}" if self.variant else ""

    # As safetensors

    @property
    def file(self) -> str:
        return f"{self._written_stem}{self._dotted_variant}.safetensors"

    @property
    def index_file(self) -> str:
        return f"{self._written_stem}.safetensors.index{self._dotted_variant}.json"

    def shard(self, number: int, count: int) -> str:
        return f"{self._written_stem}{self._dotted_variant}-{number:05}-of-{count:05}.safetensors"

    @property
    def pattern(self) -> str:
        """Matches the file, the index and any shard."""
        start = re.escape(self._written_stem + self._dotted_variant)
        return rf"(?:{start}(?:-\d{{5}}-of-\d{{5}})?\.safetensors|{re.escape(self.index_file)})"


ADAPTER_WEIGHTS, DIFFUSERS_WEIGHTS = WeightsName("adapter_model"), WeightsName("diffusion_pytorch_model")


def shard_sets(files: Iterable[str]) -> dict[str, list[str]]:
    """The numbered shards among the files, by their name with `*` for the number. GGUF's parts find each other."""
    sets: dict[str, list[str]] = {}
    for file in files:
        if (shard := partial.as_shard(file)) and WEIGHTS.search(uncompressed(file)) and ".gguf" not in file:
            sets.setdefault(shard.family, []).append(file)
    return {name: files for name, files in sets.items() if not is_training_state(name)}


def whole_name(name: str) -> str:
    """What a set of shards would be called as one file."""
    return re.sub(_SET_NUMBERS, "", name) if "*" in name else name


def weights_name(file: str) -> WeightsName | None:
    """For a file or an index that a library would start from, or a set of such shards. None for one shard."""
    if not file.startswith(STEMS) or partial.as_shard(file):
        return None
    match = re.fullmatch(_INDEX if ".index." in file else _FILE, whole_name(file))
    return WeightsName(match["stem"], match["variant"]) if match else None


def entry_points(files: Collection[str]) -> dict[str, WeightsName]:
    """Those of the files that a library would start from, the preferred first. Then the sets that lack an index."""
    found = {file: name for file in files if (name := weights_name(file))}

    def rank(file: str) -> tuple[bool, int, bool, bool]:
        return "*" in file, STEMS.index(found[file].stem), ".safetensors" not in file, file.endswith(".json")

    if not any(".index." in file and INDEX.search(file) and file not in found for file in files):  # it may be theirs
        taken = {name.file for name in found.values()}
        found |= {each: name for each in shard_sets(files) if (name := weights_name(each)) and name.file not in taken}
    return {file: found[file] for file in sorted(found, key=rank)}
