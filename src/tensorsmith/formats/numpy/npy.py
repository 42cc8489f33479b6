"""What `np.save` writes: a header, and one array that has no name."""

from tensorsmith.base import limits
from tensorsmith.core.checkpoint import Checkpoint
from tensorsmith.dtype import NUMPY_DTYPES
from tensorsmith.formats.base import FilePlan, Input, metadata_left_out, only_tensor, require_dtypes
from tensorsmith.formats.numpy.arrays import read_arrays
from tensorsmith.formats.numpy.contents import Contents, read_checkpoint
from tensorsmith.formats.numpy.header import MAGIC, encode_header


def sniff(source: Input) -> bool:
    return source.head.startswith(MAGIC)


def read(source: Input) -> Checkpoint:
    return read_checkpoint(source, "npy", contents)


def contents(source: Input, steps: limits.Budget) -> Contents:
    return Contents(*read_arrays(source.storage, "tensor", steps), nameless="tensor")


def plan(checkpoint: Checkpoint) -> FilePlan:
    tensor = only_tensor(checkpoint, "an .npy file")
    require_dtypes(checkpoint, "NumPy", NUMPY_DTYPES)
    header = encode_header(tensor)
    notes = metadata_left_out(checkpoint, "an .npy file")
    return FilePlan(len(header) + tensor.nbytes, [(0, header)], [(len(header), tensor)], notes)
