"""The JobSpec: everything that decides a job's result, as one frozen value."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from tensorsmith.errors import ArgumentError
from tensorsmith.jobs.destination import Destination
from tensorsmith.jobs.options import Changing, Encoding, Reading, declared
from tensorsmith.models.model import Model
from tensorsmith.models.references import source_place
from tensorsmith.storage.places import PathLike, Place, portable
from tensorsmith.transforms.blocks import implied_target

if TYPE_CHECKING:
    from tensorsmith.transforms.merge.recipe import Recipe

Sources: TypeAlias = "PathLike | Sequence[PathLike]"

_DECIDING = declared(Reading, Changing, Encoding)
# Unless they are given, these are no part of a digest, so that a job begun by a version without them can be finished.
_SINCE_THE_FIRST_RELEASE = ("lora", "lora_scale", "target", "imatrix", "tensor_type", "keep_nesting")


def each_source(sources: Sources) -> list[PathLike]:
    return list(sources) if isinstance(sources, Sequence) and not isinstance(sources, str | bytes) else [sources]


def frozen(**keywords: object) -> dict[str, Any]:
    """Freezing twice changes nothing, for the options of Reading."""
    return {name: _DECIDING[name].kind.freeze(value) for name, value in keywords.items()}


class JobSpec(NamedTuple):
    """The command line and Python build it, workers receive it, and resuming hashes it."""

    sources: tuple[Place | Model, ...]  # or one Model that is open already, which can't be sent or hashed
    options: tuple[tuple[str, Any], ...]  # all of them, each in its frozen form
    destination: Destination | None = None
    recipe: Recipe | None = None  # by which the sources are merged. Without one, their tensors are put side by side

    @classmethod
    def of(
        cls, sources: Sequence[PathLike | Model], keywords: Mapping[str, Any], destination: Destination | None = None
    ) -> JobSpec:
        """Keywords that only say how to run it are ignored."""
        if not sources:
            raise ArgumentError("there is no source to read")
        options = frozen(**{name: keywords.get(name, option.kind.default) for name, option in _DECIDING.items()})
        options["target"] = options["target"] or implied_target(options["quantize"])
        if destination is not None:  # as it has settled them
            options |= {"format": destination.format.name, "max_shard_size": destination.max_shard_size}
            options["dequantize"] |= bool(options["quantize"]) and "quantized" not in destination.format.abilities
        places = tuple(source if isinstance(source, Model) else source_place(source) for source in sources)
        return cls(places, tuple(options.items()), destination)

    def option(self, name: str) -> Any:
        return dict(self.options)[name]

    def with_options(self, **options: Any) -> JobSpec:
        """They are in their frozen form."""
        return self._replace(options=tuple((dict(self.options) | options).items()))

    @property
    def places(self) -> list[Place]:
        """Of the sources that aren't open already."""
        return [source for source in self.sources if not isinstance(source, Model)]

    @property
    def is_portable(self) -> bool:
        """Whether another process, or a later run, can open the sources."""
        return len(self.places) == len(self.sources)

    def portable(self) -> JobSpec:
        if not self.is_portable:
            raise ArgumentError("on a cluster every source must be a path, which the workers can open")
        spec = self.with_options(lora=tuple(map(portable, self.option("lora"))))
        if imatrix := self.option("imatrix"):
            spec = spec.with_options(imatrix=portable(imatrix))
        return spec._replace(sources=tuple(map(portable, self.places)))

    def digest(self) -> str:
        """Equal for the same job, however it was spelled, whatever has become of its sources."""
        from hashlib import sha256

        from tensorsmith.core.metadata import plain

        spec = self.portable()
        options = {name: value for name, value in spec.options if value or name not in _SINCE_THE_FIRST_RELEASE}
        paths = list(map(str, (*spec.sources, *options.pop("lora", ()))))
        if "imatrix" in options:
            options["imatrix"] = str(options["imatrix"])
        if recipe := spec.recipe:
            options["recipe"] = repr(recipe._replace(adapters=())), [f"{n} {path}" for n, path in recipe.adapters]
        return sha256(json.dumps(plain([paths, tuple(options.items())])).encode()).hexdigest()
