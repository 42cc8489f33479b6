"""What a file and all the containers inside it may take between them."""

from __future__ import annotations

from tensorsmith.base import limits
from tensorsmith.base.units import MIB
from tensorsmith.storage.base import Storage

KEPT_BYTES = 24 * MIB  # of decoded content that stays in memory
_MOST_SEEK_POINTS = 512  # each is a copy of zlib's state, of 40 KiB


class Allowance:
    """One for the outermost file, so that nesting multiplies no limit."""

    def __init__(self, file: Storage) -> None:
        self.decoded_bytes = limits.Budget(limits.EXPANSION, file.path, scale=max(file.size, MIB))
        self.steps = limits.Budget(limits.STEPS, file.path)
        self.kept_bytes = KEPT_BYTES  # what is left of them
        self.seek_points = _MOST_SEEK_POINTS
        self.seek_point_spacing = max(MIB, file.size // _MOST_SEEK_POINTS + 1)  # in compressed bytes
