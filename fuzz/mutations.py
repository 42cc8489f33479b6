"""Changes to JSON and YAML that leave them well-formed, and so reach the code behind the parser."""

import copy
import json

import yaml

NUMBERS = [0, 1, -1, 2, 3, 64, 0.5, -0.5, 1e-300, 1e39, 2**31, 2**64, 10**400, float("inf"), float("nan")]
ODD_VALUES = [*NUMBERS, None, True, False, "", "1", "(", "\0", "\ud800", [], [[]], [None], [0, 1], {}, {"": {}}]
_LOADERS = {"json": json.loads, "yml": yaml.safe_load}


def _slots(node):
    """Each container under this one, with each of its keys. A vocabulary counts for little."""
    keys = list(node) if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else []
    for key in keys if len(keys) < 64 else keys[:: len(keys) // 4]:
        yield node, key
        yield from _slots(node[key])


def with_one_change(name, data, chance):
    """None if this is no JSON or YAML, or no longer."""
    kind = name.rpartition(".")[2]
    try:
        holder = [_LOADERS[kind](data)]
        slots = list(_slots(holder))
    except (KeyError, ValueError, RecursionError, yaml.YAMLError):
        return None
    (container, key), (other, other_key) = chance.choices(slots, k=2)
    match chance.randrange(6):
        case 0 if container is not holder:
            del container[key]
        case 1:
            container[key] = copy.deepcopy(other[other_key])
        case 2 if isinstance(container[key], dict):
            container[key][other_key] = copy.deepcopy(other[other_key])
        case _:
            container[key] = chance.choice(ODD_VALUES)
    try:
        return (json.dumps if kind == "json" else yaml.safe_dump)(holder[0]).encode()
    except (TypeError, ValueError):
        return None
