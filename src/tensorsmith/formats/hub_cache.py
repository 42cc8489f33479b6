"""A repository's folder in the Hugging Face cache: `refs/` names commits, and `snapshots/` has a folder for each."""

from __future__ import annotations

from tensorsmith.errors import UnknownFormatError, some_of
from tensorsmith.formats.base import Input
from tensorsmith.formats.names import visible_names

_LONGEST_COMMIT = 64


def snapshot_in(folder: Input) -> Input:
    """The one that the libraries load unless they are given a revision."""
    snapshots, main = folder.child("snapshots"), folder.child("refs/main")
    commits = visible_names(snapshots)
    wanted = main.head[:_LONGEST_COMMIT].decode(errors="replace").strip() if main.exists else None
    if wanted in commits:
        return snapshots.child(wanted)
    if len(commits) == 1:
        return snapshots.child(commits[0])
    if not commits:
        raise UnknownFormatError(f"{folder.path}: this cache of a repository has no snapshot. Download it again.")
    raise UnknownFormatError(
        f"{folder.path}: this cache has the commits {some_of(commits, 8)}, and none is known to be main. "
        f"Name one, as in {snapshots.path / commits[0]}."
    )
