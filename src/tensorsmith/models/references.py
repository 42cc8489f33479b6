"""A model as people name it: by a path, a URL, or `owner/name@revision` on the Hub."""

from __future__ import annotations

import os
import re
import warnings
from pathlib import Path

from tensorsmith.errors import MissingFileError, StorageError
from tensorsmith.formats.names import CONTAINERS, WEIGHTS
from tensorsmith.storage.places import PathLike, Place, as_place

_HUB_NAME = r"(?P<owner>\w[\w.-]*)/(?P<name>\w[\w.-]*)(@[\w./-]+)?"
_IN_NO_PATH = r"[\0\ud800-\udc7f\udd00-\udfff]"  # the other surrogates stand for bytes that aren't UTF-8
_HUB_SITES = ("huggingface.co/", "www.huggingface.co/", "hf.co/")  # as ollama's users write it, without a scheme


def is_local(text: str, folder: Path) -> bool:
    return any(os.path.exists(each / os.path.expanduser(text)) for each in (Path(), folder))


def place_of(text: str, folder: Path) -> Place:
    """For a name in a recipe or a config: from the current folder, or else from that file's, or else on the Hub."""
    if re.search(_IN_NO_PATH, text):
        raise StorageError(f"can't read {text!r}: it has a character that no path can have")
    hub = re.fullmatch(_HUB_NAME, text)
    if hub and not is_local(hub["owner"], folder):
        return as_place(f"hf://{text}")
    place = as_place(text)
    is_beside = isinstance(place, Path) and not os.path.exists(place) and is_local(text, folder)
    return folder / text if is_beside else place


def source_place(given: PathLike) -> Place:
    """For a source that the user gives. What is more likely a mistyped path is never sent to the Hub."""
    if not isinstance(given, str) or "/" not in given or os.path.lexists(given):
        return as_place(given)
    if given.startswith(_HUB_SITES):
        return as_place(f"https://{given}")
    hub = re.fullmatch(_HUB_NAME, given)
    if hub is None or os.path.isfile(hub["owner"]) or _is_named_as_a_file(hub["name"]):
        return as_place(given)
    if os.path.isdir(hub["owner"]):
        from tensorsmith.formats.tensorflow import file_for_prefix

        if file_for_prefix(Path(given)):
            return as_place(given)
        raise MissingFileError(
            f"can't read {given}: there is no such file or folder in {hub['owner']}. "
            f"For the Hub's repository of that name, write hf://{given}"
        )
    warnings.warn(f"there is no path {given}, so it is read from the Hub, as hf://{given}", stacklevel=2)
    return as_place(f"hf://{given}")


def _is_named_as_a_file(name: str) -> bool:
    return bool(WEIGHTS.search(name) or CONTAINERS.search(name) or re.search(r"\.(json|index|pb|joblib)$", name))
