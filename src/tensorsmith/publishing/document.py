"""A small output, such as a report or a picture."""

from tensorsmith.publishing import publication
from tensorsmith.publishing.base import Publication
from tensorsmith.storage.places import PathLike, as_place


class Document:
    """Making one checks its place, so that a long job doesn't fail at its end."""

    def __init__(self, path: PathLike, *, force: bool) -> None:
        self.path, self._force = as_place(path), force
        self._publication(0)

    def _publication(self, size: int) -> Publication:
        return publication(self.path.parent, {self.path.name: size}, force=self._force)

    def publish(self, content: bytes) -> None:
        with (
            self._publication(len(content)).drafting() as draft,
            draft.create(self.path.name, len(content)) as write_at,
        ):
            write_at(0, content)
