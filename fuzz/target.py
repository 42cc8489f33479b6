"""What is done with each input. Success and a TensorsmithError are the only allowed outcomes."""

import json
import os
import shutil
import warnings
from contextlib import chdir, suppress
from dataclasses import dataclass
from unittest import mock

import tensorsmith as ts

_MOST_ELEMENTS = 1 << 16


@dataclass
class _Files:
    """Sound files, of which one is replaced by each input."""

    files: dict[str, bytes]
    mutated: str

    @property
    def seed(self):
        return self.files[self.mutated]

    def set_up(self, folder):
        for name, data in self.files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(data)

    def _replace(self, folder, data):
        (folder / self.mutated).unlink()  # rewriting a file would make ext4 flush it
        (folder / self.mutated).write_bytes(data)


@dataclass
class Job(_Files):
    """A command that runs in the files' folder. Its last argument is its output."""

    command: str
    arguments: tuple
    options: dict

    def exercise(self, folder, data):
        """Whether it succeeded."""
        # A recipe's paths and URLs are read, so an input must not spell one that leaves the folder.
        self._replace(folder, data.replace(b"/", b"") if self.command == "merge" else data)
        with (
            chdir(folder),
            mock.patch.dict(os.environ, HF_HUB_OFFLINE="1"),
            mock.patch("socket.getaddrinfo", side_effect=AssertionError("a job asked for a host")),
            warnings.catch_warnings(action="ignore"),
        ):
            try:
                getattr(ts, self.command)(*self.arguments, **self.options, threads=1)
            except ts.TensorsmithError:
                return False
            output = self.arguments[-1]
            try:
                ts.open(output).close()
            finally:
                (shutil.rmtree if os.path.isdir(output) else os.unlink)(output)
        return True


@dataclass
class Scene(_Files):
    """A checkpoint, which is opened and read. `opened` is its file or folder."""

    opened: str

    @classmethod
    def of(cls, data):
        return cls({"input": data}, "input", "input")

    def exercise(self, folder, data):
        """Whether the input opened."""
        self._replace(folder, data)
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
