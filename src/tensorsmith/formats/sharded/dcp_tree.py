"""The nested object that was given to torch.distributed.checkpoint, from the path that it recorded for each name."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

from tensorsmith.base import limits
from tensorsmith.core.checkpoint import TensorName
from tensorsmith.core.nesting.tree import Packed

_GAP = None  # in a list, where an empty dict was: torch saves nothing for one


def tree_from(paths: Mapping[str, Sequence[str | int]], values: Packed, steps: limits.Budget) -> Packed:
    """`values` has a dict of what isn't a tensor, by name. In a path, an int is a position in a list."""
    tree: dict[str, Any] = {}
    dicts = [tree]
    for name, path in paths.items():
        container: Any = tree
        for key, next_key in pairwise(path):
            if _slot(container, key, steps) is _GAP:
                container[key] = [] if isinstance(next_key, int) else {}
                if isinstance(container[key], dict):
                    dicts.append(container[key])
            container = container[key]
        _slot(container, path[-1], steps)
        container[path[-1]] = values.tree.get(name, TensorName(name))
    for each in dicts:
        _mend_optimizer(each)
        _mend_scheduler(each)
    return Packed(tree, values.names)


def _slot(container: Any, key: Any, steps: limits.Budget) -> Any:
    """Makes room under the key, and gives what is there."""
    steps.spend()
    if isinstance(container, dict):
        return container.setdefault(key, _GAP)
    lacking = max(0, key + 1 - len(container))
    steps.spend(lacking)
    container += [_GAP] * lacking
    return container[key]


def _mend_optimizer(entries: dict[str, Any]) -> None:
    """Saving drops an empty `state`, and turns its keys into text, which an optimizer would silently pass over."""
    groups = entries.get("param_groups")
    if not isinstance(groups, list) or not all(isinstance(group, dict) for group in groups):
        return
    lists = [group.get("params") for group in groups]
    if not lists or not all(isinstance(each, list) for each in lists):
        return
    numbers = {str(number): number for each in lists for number in each if type(number) is int}
    state = entries.setdefault("state", {})
    if isinstance(state, dict) and state.keys() <= numbers.keys():
        entries["state"] = {numbers[key]: value for key, value in state.items()}


def _mend_scheduler(entries: dict[str, Any]) -> None:
    """With text for keys, MultiStepLR would never reach a milestone."""
    milestones = entries.get("milestones")
    if "last_epoch" not in entries or not isinstance(milestones, dict):
        return
    if all(isinstance(key, str) and re.fullmatch("[0-9]{1,18}", key) for key in milestones):
        entries["milestones"] = Counter({int(key): count for key, count in milestones.items()})
