"""The models that a recipe names: `path`, `owner/name@revision` or `path+adapter`."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from tensorsmith.models.references import is_local, place_of
from tensorsmith.storage.places import Place, portable
from tensorsmith.transforms.merge.yaml_file import Node


class _Reference(NamedTuple):
    model: Place
    adapter: Place | None


def _path(node: Node) -> str:
    if isinstance(node.value, os.PathLike):
        return str(os.fspath(node.value))
    if not isinstance(node.value, Mapping):
        return node.text()
    revision = node.entries(("path", "revision")).get("revision")
    return node.at("path").text() + (f"@{revision.text()}" if revision else "")


class References:
    """Numbers each model once, however it is spelled. `folder` is the recipe's."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._numbers: dict[_Reference, int] = {}  # by its absolute paths
        self.sources: list[Place] = []

    @property
    def adapters(self) -> tuple[tuple[int, Place], ...]:
        return tuple((number, each.adapter) for each, number in self._numbers.items() if each.adapter)

    def number(self, node: Node) -> int:
        model, adapter = self._paths(node)
        place = place_of(model, self._folder)
        key = _Reference(portable(place), portable(place_of(adapter, self._folder)) if adapter else None)
        if key not in self._numbers:
            self._numbers[key] = len(self.sources)
            self.sources.append(place)
        return self._numbers[key]

    def _paths(self, node: Node) -> tuple[str, str]:
        """Of the model, and of its adapter if it has one."""
        if isinstance(node.value, Mapping) and "path" not in node.value:
            adapter = node.entries(("model", "lora")).get("lora")
            return _path(node.at("model")), _path(adapter) if adapter else ""
        text = _path(node)
        if "+" not in text or is_local(text, self._folder):
            return text, ""
        before, _, after = text.rpartition("+")
        return before.strip(), after.strip()
