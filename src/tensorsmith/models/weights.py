"""The names under which transformers, diffusers and peft look for weights."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import NamedTuple

from tensorsmith.formats import partial

ADAPTER_CONFIG = "adapter_config.json"
# In the order in which a folder's files are preferred.
STEMS = ("model", "pytorch_model", "diffusion_pytorch_model", "adapter_model")
_STEM = "|".join(STEMS)
_FILE = rf"(?P<stem>{_STEM})(\.(?P<variant>[\w-]+))?\.(?P<kind>safetensors|bin)"
# Old versions of diffusers put the variant before `index`.
_INDEX = rf"(?P<stem>{_STEM})\.(?P<kind>safetensors|bin)(\.index)?(\.(?!index)(?P<variant>[\w-]+))?(\.index)?\.json"
# Any other word in that place, as in `model.epoch3.safetensors`, is a variant only if it is asked for.
_USUAL_VARIANT = r"(fp|bf|int)\d+[\w-]*|(non?[_-]?)?ema[\w-]*"


class WeightsName(NamedTuple):
    stem: str = "model"
    variant: str | None = None

    @property
    def is_adapter(self) -> bool:
        return self.stem == "adapter_model"

    @property
    def is_diffusers(self) -> bool:
        return self.stem == "diffusion_pytorch_model"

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


def weights_name(file: str) -> WeightsName | None:
    """For a file or an index that a library would start from. None for a shard, or for any other name."""
    if not file.startswith(STEMS) or partial.as_shard(file):
        return None
    match = re.fullmatch(_INDEX if ".index." in file else _FILE, file)
    return WeightsName(match["stem"], match["variant"]) if match else None


def entry_points(files: Iterable[str]) -> dict[str, WeightsName]:
    """Those of the files that a library would start from, the preferred first."""
    found = {file: name for file in files if (name := weights_name(file))}

    def rank(file: str) -> tuple[int, bool, bool]:
        return STEMS.index(found[file].stem), ".safetensors" not in file, file.endswith(".json")

    return {file: found[file] for file in sorted(found, key=rank)}
