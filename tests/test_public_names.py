"""What is public is kept in every later release, so adding to it must be deliberate."""

import os
import subprocess
import sys

import tensorsmith as ts


def test_the_public_names():
    assert sorted(ts.__all__) == [
        "Checkpoint", "DType", "Manager", "SparseTensor", "Tensor", "TensorsmithError", "asarray", "assert_close",
        "concatenate", "convert", "decode", "diff", "encode", "generate", "inspect", "open", "save", "show", "verify",
    ]  # fmt: skip
    assert all(getattr(ts, name).__doc__ for name in ts.__all__)


def test_importing_loads_nothing_else():
    code = (
        "import sys, tensorsmith; print([name for name in sys.modules if name.startswith(('tensorsmith.', 'numpy'))])"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"


def test_shell_completion(cli):
    def offered(line):
        return cli(env=os.environ | {"COMP_LINE": line, "COMP_POINT": str(len(line))}).out.split()

    assert offered("tensorsmith con") == ["convert"]
    assert offered("tensorsmith convert a.pt --de") == ["--dedupe", "--densify", "--dequantize"]
    assert offered("tensorsmith convert a") == []
