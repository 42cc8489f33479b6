"""One tensor's bytes, row-major and little-endian, with no header. Nothing in it says how to read it back."""

from tensorsmith.core.checkpoint import Checkpoint
from tensorsmith.formats.base import FilePlan, metadata_left_out, only_tensor


def plan(checkpoint: Checkpoint) -> FilePlan:
    tensor = only_tensor(checkpoint, "a raw file")
    return FilePlan(tensor.nbytes, [], [(0, tensor)], metadata_left_out(checkpoint, "a raw file"))
