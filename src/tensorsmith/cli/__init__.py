"""The command line: arguments in, tables and progress out.

It uses argparse because start-up is most of what `inspect` costs, and the command-line frameworks
take longer to import than a large checkpoint takes to list.
"""

import gc
import os
import sys
import warnings
from importlib import import_module

from tensorsmith.cli.names import COMMANDS


def run(arguments: list[str]) -> int:
    from tensorsmith import __version__
    from tensorsmith.cli.options import Parser
    from tensorsmith.engines import kernels

    if line := os.environ.get("COMP_LINE"):
        from tensorsmith.cli.completion import completions

        typed = line[: int(os.environ.get("COMP_POINT", len(line)))]
        sys.stdout.writelines(f"{word}\n" for word in completions(typed))
        return 0
    if arguments and arguments[0] in COMMANDS:
        command = import_module(f"tensorsmith.cli.{arguments[0]}")
        parser = Parser(f"tensorsmith {arguments[0]}", COMMANDS[arguments[0]])
        command.add_arguments(parser)
        status: int = command.run(parser.parse(arguments[1:]))
        return status
    parser = Parser("tensorsmith", "Work with model checkpoints, without PyTorch and without running their code.")
    parser.add_argument(
        "--version", action="version", version=f"tensorsmith {__version__} ({kernels.instruction_set()})"
    )
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary)
    parser.epilog = "`tensorsmith COMMAND --help` has a command's options and examples."
    parser.parse_args(arguments)
    parser.print_help(sys.stderr)
    return 2


def main() -> None:
    # An index is many small objects without cycles, and looking for cycles in it would take as long as reading it.
    gc.set_threshold(500_000, 50, 100)
    from tensorsmith.base.text import printable
    from tensorsmith.errors import TensorsmithError
    from tensorsmith.storage import system

    system.interrupt_on_termination()
    warnings.simplefilter("always", UserWarning)  # they are part of the result, whatever PYTHONWARNINGS says
    warnings.showwarning = lambda message, *_, **__: print(f"warning: {printable(str(message))}", file=sys.stderr)
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        status = run(sys.argv[1:])
        sys.stdout.flush()
    except KeyboardInterrupt:
        status = 130
    except (TensorsmithError, OSError, MemoryError) as error:
        if isinstance(error, OSError) and system.is_closed_pipe(error):  # the reader has seen enough, as `head` does
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            sys.exit(141)
        print(f"error: {printable(str(error) or 'out of memory')}", file=sys.stderr)
        status = 2
    gc.freeze()  # or the interpreter would search everything for cycles again as it exits
    sys.exit(status)
