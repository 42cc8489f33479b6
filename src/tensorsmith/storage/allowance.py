"""What a file and all the containers inside it may take between them."""

from __future__ import annotations

from tensorsmith.base import limits
from tensorsmith.base.units import MIB
from tensorsmith.storage.base import Storage

KEPT_BYTES = 24 * MIB
_MOST_LANDMARKS = 512  # of 40 KiB each


class Allowance:
    """One for the outermost file, so that nesting multiplies no limit."""

    def __init__(self, file: Storage) -> None:
        self.decoded_bytes = limits.Budget(limits.EXPANSION, file.path, scale=max(file.size, MIB))
        self.steps = limits.Budget(limits.STEPS, file.path)
        self.kept_bytes = KEPT_BYTES  # what is left of them
        self.landmarks = _MOST_LANDMARKS
        self.landmark_spacing = max(MIB, file.size // _MOST_LANDMARKS + 1)  # in compressed bytes
