"""What is done with each input. Success and a TensorsmithError are the only allowed outcomes."""

import json
import warnings
from contextlib import suppress
from typing import NamedTuple

import tensorsmith as ts

_MOST_ELEMENTS = 1 << 16


class Scene(NamedTuple):
    """Sound files, of which one is replaced by each input. `opened` is the file or folder that is given to us."""

    files: dict[str, bytes]
    mutated: str
    opened: str

    @classmethod
    def of(cls, data):
        return cls({"input": data}, "input", "input")

    @property
    def seed(self):
        return self.files[self.mutated]

    def set_up(self, folder):
        for name, data in self.files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(data)

    def exercise(self, folder, data):
        """Whether the input opened."""
        (folder / self.mutated).unlink()  # rewriting a file would make ext4 flush it
        (folder / self.mutated).write_bytes(data)
        try:
            checkpoint = ts.open(folder / self.opened, dequantize="config.json" in self.files)
        except ts.TensorsmithError:
            return False
        with checkpoint:
            _use(checkpoint)
            if sum(tensor.size for tensor in checkpoint.values()) <= _MOST_ELEMENTS:
                with suppress(ts.TensorsmithError):
                    json.dumps(ts.verify(folder / self.opened, threads=1).to_dict(), allow_nan=False)
                with suppress(ts.TensorsmithError), warnings.catch_warnings(action="ignore"):
                    repr(ts.load(folder / self.opened, threads=1))
        return True


def _use(checkpoint):
    repr(checkpoint), checkpoint.ties
    for name, tensor in list(checkpoint.items())[:20]:
        with suppress(ts.TensorsmithError):
            _ = tensor.location
            if tensor.size <= _MOST_ELEMENTS:
                tensor.astype("float64").T.tobytes()
                ts.encode({name: tensor}, "safetensors")
    for key in list(checkpoint.metadata)[:20]:
        with suppress(ts.TensorsmithError):
            checkpoint.metadata_value(key)
