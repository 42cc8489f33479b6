"""A checkpoint's names as a tree, with the totals of each branch."""

from __future__ import annotations

import re
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

from tensorsmith.base.units import format_size
from tensorsmith.cli.folding import FOLDABLE_NUMBER, as_set, naturally
from tensorsmith.core.checkpoint import Checkpoint

COLUMNS = ("name", "tensors", "elements", "size", "share")


@dataclass(slots=True)
class Branch:
    tensors: int = 0
    elements: int = 0
    nbytes: int = 0
    children: dict[str, Branch] = field(default_factory=dict)

    @classmethod
    def of(cls, checkpoint: Checkpoint, depth: int) -> Branch:
        """A tied tensor counts under each of its names."""
        top = cls()
        for name, tensor in checkpoint.items():
            path = [top]
            for part in re.split("[./]", name)[:depth]:
                path.append(path[-1].children.get(part) or path[-1].children.setdefault(part, cls()))
            for branch in path:
                branch.tensors += 1
                branch.elements += tensor.size
                branch.nbytes += tensor.nbytes
        return top

    def as_dicts(self) -> list[dict[str, Any]]:
        """Its children."""
        return [
            {
                "name": name,
                "tensors": each.tensors,
                "size": each.elements,
                "nbytes": each.nbytes,
                "tree": each.as_dicts(),
            }
            for name, each in self.children.items()
        ]

    def rows(self, *, sort: str | None, unfold: bool) -> Iterator[list[str]]:
        """Under COLUMNS. A branch that is folded shows the totals of all that it stands for."""

        def rows_under(parent: Branch, indent: str, copies: int) -> Iterator[list[str]]:
            children = [(name, each, 1) for name, each in parent.children.items()] if unfold else parent._folded()
            if sort == "name":
                children.sort(key=lambda child: naturally(child[0]))
            elif sort == "size":
                children.sort(key=lambda child: -child[1].nbytes * child[2])
            for name, child, members in children:
                count = copies * members
                totals = f"{count * child.tensors:,}", f"{count * child.elements:,}", format_size(count * child.nbytes)
                yield [indent + name, *totals, f"{count * child.nbytes / (self.nbytes or 1):.1%}"]
                yield from rows_under(child, f"{indent}  ", count)

        return rows_under(self, "", 1)

    def _form(self) -> Hashable:
        """Equal for branches that are alike at every depth."""
        children = tuple((name, each._form()) for name, each in self.children.items())
        return self.tensors, self.elements, self.nbytes, children

    def _folded(self) -> list[tuple[str, Branch, int]]:
        """Its children, each with how many it stands for. Numbered ones that are alike are one."""
        groups: dict[Hashable, list[str]] = {}
        for name, child in self.children.items():
            key = child._form() if re.fullmatch(FOLDABLE_NUMBER, name) else name
            groups.setdefault(key, []).append(name)
        return [
            (as_set(list(map(int, names))) if len(names) > 1 else names[0], self.children[names[0]], len(names))
            for names in groups.values()
        ]
