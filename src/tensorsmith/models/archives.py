"""An archive that stands for no one model, as Stable-Baselines3's doesn't: each checkpoint in it is a component."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping

from tensorsmith import formats
from tensorsmith.core.checkpoint import TensorName
from tensorsmith.errors import UnknownFormatError, some_of
from tensorsmith.formats import partial
from tensorsmith.formats.base import Input
from tensorsmith.formats.names import CONTAINERS, INDEX, WEIGHTS, model_names, visible_names
from tensorsmith.models import pipelines
from tensorsmith.models.model import Model, Requested

_MOST_SNIFFED = 100  # files, where none is named like a checkpoint


def _is_named_like_one(name: str) -> bool:
    return bool(
        INDEX.search(name)
        or CONTAINERS.search(name)
        or name.endswith(".joblib")
        or (WEIGHTS.search(name) and not partial.as_shard(name))
    )


def _entries(folder: Input, prefix: str = "") -> Iterator[tuple[str, Input]]:
    """Files, and the folders that hold one model or are one, by their paths."""
    for name in visible_names(folder):
        entry = Input(folder.path / name, folder.scope)
        is_whole = not entry.is_folder or "data.pkl" in entry.names or _is_one_model(entry)
        yield from [(prefix + name, entry)] if is_whole else _entries(entry, f"{prefix}{name}/")


def _is_one_model(folder: Input) -> bool:
    has_config = any(name in folder.names for name in ("config.json", "adapter_config.json"))
    is_pipeline = any(name in folder.names for name in pipelines.PIPELINE_INDEXES)
    return bool(formats.identify(folder) or is_pipeline or (has_config and model_names(folder)))


def checkpoints_in(top: Input) -> dict[str, Input]:
    """By their paths."""
    entries = dict(_entries(top))
    named = {path: entry for path, entry in entries.items() if entry.is_folder or _is_named_like_one(entry.path.name)}
    if named or len(entries) > _MOST_SNIFFED:
        return named
    return {path: entry for path, entry in entries.items() if formats.identify(entry)}


def _stem(path: str, entry: Input) -> str:
    return path if entry.is_folder else re.sub(WEIGHTS, "", re.sub(CONTAINERS, "", re.sub(INDEX, "", path)))


def _by_name(members: Mapping[str, Input]) -> dict[str, Input]:
    """Without their extensions, unless only those tell two apart."""
    named = {_stem(path, entry): entry for path, entry in members.items()}
    return named if len(named) == len(members) else dict(members)


def _picked(members: Mapping[str, Input], root: str | None) -> dict[str, Input]:
    """The one whose name or path `root` starts with, under that. `policy.optimizer` isn't inside `policy`."""
    spellings = {**_by_name(members), **members}
    starts = [name for name in spellings if root and f"{root.rstrip('./')}.".startswith(f"{name}.")]
    return {name: spellings[name] for name in sorted(starts, key=len)[-1:]}


def rivals_of(model: Model, top: Input, root: str | None) -> dict[str, Input]:
    """The archive's checkpoints, if `root` is one of them and no subtree of the archive's own model."""
    name = (root or "").rstrip("./")
    if not name or any(key.startswith((f"{name}.", f"{name}/")) for key in model):
        return {}
    members = checkpoints_in(top)
    return members if _picked(members, root) else {}


def joined(
    top: Input, members: Mapping[str, Input], root: str | None, read: Callable[[Input], Model], variant: str | None
) -> Model:
    """Only the one that `root` picks is read, if it picks one."""
    if len(members) == 1 and not _picked(members, root):
        return read(*members.values())
    wanted = _picked(members, root) or _by_name(members)
    parts, unknown = {}, []
    for name, entry in wanted.items():
        try:
            parts[name] = read(entry)
        except UnknownFormatError as error:
            unknown.append(error)
    if not parts:
        raise unknown[0]
    others = [path for path, entry in members.items() if entry not in wanted.values()]
    notes = [str(error).removeprefix(f"{top.path}/").removesuffix(".") for error in unknown]
    notes += map(Requested, _other_notes(others))
    model = pipelines.joined(top, parts, variant).derive(notes=notes)
    if any(part.origin.nested for part in parts.values()):
        model.origin = model.origin._replace(nested=lambda: _nested(parts))
    if root or len(parts) == 1:
        return model
    return model.with_warning(
        f"{top.path} holds several checkpoints, so each name starts with its own: {some_of(list(parts), 8)}. "
        f"To take one as it was saved, choose it with --root."
    )


def _nested(parts: Mapping[str, Model]) -> object:
    """A dict of the checkpoints' own objects."""
    from tensorsmith.core.nesting.tree import renamed

    def under(prefix: str, part: Model) -> object:
        tree = part.origin.nested() if part.origin.nested else {name: TensorName(name) for name in part}
        return renamed(tree, lambda name: f"{prefix}.{name}")

    return {prefix: under(prefix, part) for prefix, part in parts.items()}


def _other_notes(paths: list[str]) -> list[str]:
    return [f"the archive's other checkpoints {some_of(paths, 8)}"] if paths else []


def with_others_noted(model: Model, top: Input) -> Model:
    """A folder's files are in plain sight, and an archive's are not."""
    origins = [component.origin for component in model.components]
    used = {path for origin in origins for path in (origin.path, origin.folder, *origin.shards)}
    if model.is_pipeline or model.origin.folder != top.path:
        return model
    files = (name for name in visible_names(top) if _is_named_like_one(name) and top.path / name not in used)
    unnoted = [name for name in files if not any(name in note for note in model.origin.notes)]
    return model.derive(notes=_other_notes([name for name in unnoted if not CONTAINERS.search(name)]))
