"""A model as a recipe or an adapter names it: by a path, a URL, or `owner/name@revision` on the Hub."""

from __future__ import annotations

import os
import re
from pathlib import Path

from tensorsmith.storage.places import Place, as_place

_HUB_NAME = r"(\w[\w.-]*)/\w[\w.-]*(@[\w./-]+)?"


def is_local(text: str, folder: Path) -> bool:
    return any(os.path.exists(each / os.path.expanduser(text)) for each in (Path(), folder))


def place_of(text: str, folder: Path) -> Place:
    """From the current folder, or else from that of the file that names it, or else on the Hub."""
    hub = re.fullmatch(_HUB_NAME, text)
    if hub and not is_local(hub[1], folder):
        return as_place(f"hf://{text}")
    place = as_place(text)
    is_beside = isinstance(place, Path) and not os.path.exists(place) and is_local(text, folder)
    return folder / text if is_beside else place
