"""What is public is kept in every later release, so adding to it must be deliberate."""

import inspect
import os
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import tensorsmith as ts
from tensorsmith.cli.names import COMMANDS
from tensorsmith.cli.options import Parser
from tensorsmith.commands.diff.report import Diff, TensorDiff
from tensorsmith.commands.show import Preview
from tensorsmith.commands.track.report import Run, RunFinding
from tensorsmith.commands.verify import Finding, Verification
from tensorsmith.output.report import Conversion, PlannedTensor
from tensorsmith.sources.source import Location

# Shared between our own modules, and so without an underscore. docs/python.md says that they are not public.
INTERNAL = {"source", "layout", "history", "derive", "where", "each_nbytes", "of", "cells", "rows"}
RESULTS = (Conversion, PlannedTensor, Diff, TensorDiff, Preview, Verification, Finding, Run, RunFinding, Location)


def described(name, function):
    parameters = (each for each in inspect.signature(function).parameters.values() if each.name != "self")
    return f"{name}({', '.join(str(each.replace(annotation=each.empty)) for each in parameters)})"


def members(kind):
    names = {*dir(kind), *getattr(kind, "__annotations__", ())} - {*dir(tuple), *INTERNAL} | {
        *getattr(kind, "_fields", ())
    } & {"index"}
    for name in sorted(name for name in names if not name.startswith("_")):
        member, full_name = getattr(kind, name, None), f"{kind.__name__}.{name}"
        yield described(full_name, member) if inspect.isfunction(member) else full_name


def interface():
    for name in sorted(ts.__all__):
        value = getattr(ts, name)
        assert value.__doc__
        yield from [described(name, value)] if inspect.isfunction(value) or value is ts.Manager else [name]
        yield from members(value) if inspect.isclass(value) and value is not ts.TensorsmithError else ()
    for kind in RESULTS:
        yield from members(kind)
    for command in COMMANDS:
        import_module(f"tensorsmith.cli.{command}").add_arguments(parser := Parser(""))
        yield f"tensorsmith {command} {' '.join(sorted(parser.options))}"


def test_the_public_interface():
    assert list(interface()) == Path(__file__).with_name("public_interface.txt").read_text().splitlines()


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
    assert offered("tensorsmith convert a") == offered("tensorsmith convert ") == []
    assert offered("tensorsmith convert --dtype b") == ["bfloat16"]
    assert offered("tensorsmith convert --overflow ") == ["error", "saturate", "ieee"]
