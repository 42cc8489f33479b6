"""From whichever file or folder the user names to the checkpoint that it stands for."""

from __future__ import annotations

import re

from tensorsmith.core.checkpoint import Checkpoint
from tensorsmith.errors import UnknownFormatError, some_of
from tensorsmith.formats.base import Input, parsing
from tensorsmith.formats.names import OTHER_MODELS_NOTE, model_names, visible_names
from tensorsmith.formats.tensorflow import bundle, signs, slices
from tensorsmith.formats.tensorflow.graph import Graph
from tensorsmith.formats.tensorflow.table import Table
from tensorsmith.formats.unknown import failed_download

_OLD_SHARD = re.compile(r"(.+)-(?:\d{5}|\?{5})-of-(\d{5})")  # a state file has question marks
_LATEST = re.compile(rb"""model_checkpoint_path\s*:\s*(["'])(.*)\1""")
_VARIABLES = "variables/variables.index"
_OLD_STARTS = (b"\x0a", b"\x12")  # of the first record's value. A bundle's starts with a number


def read(source: Input) -> Checkpoint:
    name = source.path.name
    if source.is_folder:
        return _read_folder(source)
    if name in signs.SAVED_MODELS:
        return _read_saved_model(source, is_named=True)
    if signs.is_state(source):
        return _read_folder(_folder_of(source))
    if signs.is_data(name):
        return _read_found(source, re.sub(signs.DATA_SUFFIX, ".index", name))
    if signs.is_table(source):
        return _read_table(source)
    if name.endswith(".meta"):
        return _read_beside_graph(source)
    return Graph(source).checkpoint()


def _folder_of(file: Input) -> Input:
    """By way of `child`, which refuses for bytes that are in no folder."""
    return Input(file.child(file.path.name).path.parent, file.scope)


def _read_table(file: Input) -> Checkpoint:
    with parsing(file.path):
        if cause := failed_download(file):
            raise file.error(cause)
        table = Table(file.storage)
        first = next(table.records(check=False), None)
        if first is None or first[0]:
            raise UnknownFormatError(f"{file.path}: this is a LevelDB table, but not a TensorFlow checkpoint")
        _, wire, value = first
        if wire.read(value.start, 1) in _OLD_STARTS:
            return slices.read(_old_shards(file))
        return bundle.read(file, table)


def _old_shards(file: Input) -> list[Input]:
    match = _OLD_SHARD.fullmatch(file.path.name)
    if match is None or int(match[2]) <= 1:
        return [file]
    shards = []
    for number in range(int(match[2])):
        shards.append(file.child(f"{match[1]}-{number:05}-of-{match[2]}"))
        if not shards[-1].exists:
            raise file.error(f"the shard {shards[-1].path.name!r} is missing. Put that file beside this one.")
    return shards


def _read_found(beside: Input, name: str) -> Checkpoint:
    """An index may be known of only through its data files."""
    table = beside.child(name)
    if not table.exists:
        raise beside.error(
            f"this TensorFlow checkpoint lacks {name!r}, which has the names and shapes of its tensors. "
            f"Put that file beside the data."
        )
    return _read_table(table)


def _read_beside_graph(meta: Input) -> Checkpoint:
    prefix = meta.path.name.removesuffix(".meta")
    if meta.child(f"{prefix}.index").exists:
        return _read_found(meta, f"{prefix}.index")
    folder = _folder_of(meta)
    if name := _checkpoints_in(folder).get(prefix):
        return _read_found(folder, name)
    raise UnknownFormatError(
        f"{meta.path}: a TensorFlow .meta file has only a graph. The weights would be in {prefix + '.index'!r} "
        f"and its .data files, which are not beside it."
    )


def _read_saved_model(file: Input, *, is_named: bool) -> Checkpoint:
    """Its constants stand for it only if it has no variables, and only if the graph's own file was asked for."""
    if cause := failed_download(file):
        raise file.error(cause)
    index = file.child(_VARIABLES)
    if index.exists and len(checkpoint := _read_table(index)):
        return checkpoint.derive(notes=[f"the graph in {file.path.name!r}, with any constants in it"])
    if file.path.suffix == ".pbtxt":
        raise UnknownFormatError(f"{file.path}: this SavedModel has no saved variables, and a graph as text isn't read")
    graph = Graph(file, is_saved_model=True)
    if graph.variables and not index.exists:
        raise file.error(
            f"this SavedModel has the variables {some_of(graph.variables)}, but their values are missing. "
            f"Put its 'variables' folder beside it, with 'variables.index' and the .data files."
        )
    if not is_named:
        raise UnknownFormatError(
            f"{file.path.parent}: this SavedModel has no variables, so any weights are constants in its graph. "
            f"To read those, name {file.path}"
        )
    return graph.checkpoint()


def _checkpoints_in(folder: Input, latest: str | None = None) -> dict[str, str]:
    """The file to open for each prefix. Only names that TensorFlow would give are looked into."""
    names, found = visible_names(folder), {}
    with_data = {re.sub(signs.DATA_SUFFIX, "", name) for name in names if signs.is_data(name)}
    mentioned = {latest, *(name.removesuffix(".meta") for name in names if name.endswith(".meta"))}
    for name in names:
        if name.endswith(".index"):
            prefix = name.removesuffix(".index")
            if prefix in with_data or signs.is_table(folder.child(name)):
                found[prefix] = name
            continue
        if signs.is_data(name) or name.endswith(".meta"):
            continue
        prefix = _without_shard(name)
        if prefix not in found and (prefix in mentioned or ".ckpt" in name) and signs.is_table(folder.child(name)):
            found[prefix] = name
    return found | {prefix: f"{prefix}.index" for prefix in sorted(with_data - found.keys())}


def _without_shard(name: str) -> str:
    match = _OLD_SHARD.fullmatch(name)
    return match[1] if match else name


def _latest(folder: Input) -> str | None:
    """The prefix that the state file names. Its path is often from another machine, so only the end counts."""
    state = folder.child(signs.STATE_FILE)
    match = _LATEST.match(state.head.lstrip()) if state.exists else None
    if match is None:
        return None
    path = re.sub(rb"\\([0-3][0-7]{2}|.)", _unescaped, match[2]).decode(errors="replace")
    return _without_shard(re.split(r"[/\\]", path)[-1])


def _unescaped(escape: re.Match[bytes]) -> bytes:
    return bytes([int(escape[1], 8)]) if len(escape[1]) == 3 else escape[1]


def _read_folder(folder: Input) -> Checkpoint:
    latest = _latest(folder)
    found = _checkpoints_in(folder, latest)
    if latest and latest not in found and folder.child(f"{latest}.index").exists:  # a web server lists no names
        found[latest] = f"{latest}.index"
    saved_model = next((name for name in signs.SAVED_MODELS if name in folder.names), None)
    if saved_model and (not found or folder.child(_VARIABLES).exists):
        chosen, notes = saved_model, list[str]()
        checkpoint = _read_saved_model(folder.child(chosen), is_named=False)
    else:
        chosen, notes = _choose(folder, found, latest)
        checkpoint = _read_found(folder, chosen)
    if others := [name for name in dict.fromkeys((*found.values(), *model_names(folder))) if name != chosen]:
        notes.append(f"{OTHER_MODELS_NOTE} {some_of(others)}")
    return checkpoint.derive(notes=notes)


def _choose(folder: Input, found: dict[str, str], latest: str | None) -> tuple[str, list[str]]:
    """A file, and the note if it is not the one that the state file names."""
    if latest is not None and latest in found:
        return found[latest], []
    if len(found) == 1:
        notes = [] if latest is None else [f"{latest!r}, which the file 'checkpoint' names but the folder lacks"]
        return next(iter(found.values())), notes
    causes = [] if latest is None else [f"the file 'checkpoint' names {latest!r}, which the folder lacks"]
    if found:
        causes.append(f"there are several checkpoints: {some_of(list(found.values()), 8)}. Name the one to read")
    else:
        causes.append("there is no other TensorFlow checkpoint in it")
    raise UnknownFormatError(f"{folder.path}: {', and '.join(causes)}.")
