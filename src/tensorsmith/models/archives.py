"""An archive that stands for no one model, as Stable-Baselines3's doesn't: each checkpoint in it is a component."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping

from tensorsmith import formats
from tensorsmith.core.checkpoint import TensorName
from tensorsmith.errors import UnknownFormatError, some_of
from tensorsmith.formats import partial
from tensorsmith.formats.base import Input
from tensorsmith.formats.names import CONTAINERS, INDEX, WEIGHTS, is_training_state, model_names, visible_names
from tensorsmith.models import pipelines
from tensorsmith.models.config import CONFIG_FILE
from tensorsmith.models.entry_point import holds_only_state
from tensorsmith.models.model import Model, Requested
from tensorsmith.models.weights import ADAPTER_CONFIG

_MOST_SNIFFED = 100  # files, where none is named like a checkpoint


def _has_checkpoint_name(name: str) -> bool:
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
        if not entry.is_folder or "data.pkl" in entry.names or _is_one_model(entry):
            yield prefix + name, entry
        else:
            yield from _entries(entry, f"{prefix}{name}/")


def _is_one_model(folder: Input) -> bool:
    has_config = any(name in folder.names for name in (CONFIG_FILE, ADAPTER_CONFIG))
    is_pipeline = any(name in folder.names for name in pipelines.PIPELINE_INDEXES)
    return bool(formats.identify(folder) or is_pipeline or (has_config and model_names(folder)))


def checkpoints_in(top: Input) -> dict[str, Input]:
    """By their paths."""
    entries = dict(_entries(top))
    named = {path: entry for path, entry in entries.items() if entry.is_folder or _has_checkpoint_name(entry.path.name)}
    if named or len(entries) > _MOST_SNIFFED:
        return named
    return {path: entry for path, entry in entries.items() if formats.identify(entry)}


def _stem(path: str, entry: Input) -> str:
    return path if entry.is_folder else WEIGHTS.sub("", CONTAINERS.sub("", INDEX.sub("", path)))


def _by_name(members: Mapping[str, Input]) -> dict[str, Input]:
    """Without their extensions, unless only those tell two apart."""
    named = {_stem(path, entry): entry for path, entry in members.items()}
    return named if len(named) == len(members) else dict(members)


def _picked(members: Mapping[str, Input], root: str | None) -> dict[str, Input]:
    """The one whose name or path `root` starts with, under that. `policy.optimizer` isn't inside `policy`."""
    spellings = {**_by_name(members), **members}
    starts = [name for name in spellings if root and f"{root.rstrip('./')}.".startswith(f"{name}.")]
    if not starts:
        return {}
    longest = max(starts, key=len)
    return {longest: spellings[longest]}


def checkpoints_for_root(model: Model, top: Input, root: str | None) -> dict[str, Input]:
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
    picked = _picked(members, root)
    if len(members) == 1 and not picked:
        ((path, entry),) = members.items()
        model = read(entry)
        return _with_state_warning(model, top, {path: model})
    wanted = picked or _by_name(members)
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
    if not picked:
        model = _with_state_warning(model, top, parts)
    if root or len(parts) == 1:
        return model
    return model.with_warning(
        f"{top.path} holds several checkpoints, so each name starts with its own: {some_of(list(parts), 8)}. "
        f"To take one as it was saved, choose it with --root."
    )


def _with_state_warning(model: Model, top: Input, parts: Mapping[str, Model]) -> Model:
    """Such a folder is refused. An archive may have been made just to compress the state, so it is read."""
    if not all(is_training_state(path.rpartition("/")[2]) or holds_only_state(part) for path, part in parts.items()):
        return model
    return model.with_warning(f"{top.path} holds no model, only the state of training: {some_of(list(parts), 8)}.")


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
    if model.is_pipeline or model.origin.folder != top.path:
        return model
    origin = model.components[0].origin
    used = {origin.path, origin.folder, *origin.shards}
    files = (name for name in visible_names(top) if _has_checkpoint_name(name) and top.path / name not in used)
    unnoted = [name for name in files if not any(name in note for note in model.origin.notes)]
    return model.derive(notes=_other_notes([name for name in unnoted if not CONTAINERS.search(name)]))
