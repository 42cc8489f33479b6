"""The command line: arguments in, tables and progress out."""

import gc
import os
import sys


def main() -> None:
    # An index is many small objects without cycles, and looking for cycles in it would take as long as reading it.
    gc.set_threshold(200_000, 50, 100)
    from tensorsmith.cli.text import printable
    from tensorsmith.errors import TensorsmithError
    from tensorsmith.storage import system

    system.interrupt_on_termination()
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        from tensorsmith.cli.commands import app

        try:
            app(prog_name="tensorsmith")
        finally:
            sys.stdout.flush()
    except BrokenPipeError:  # the reader has seen enough, as `head` does
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except KeyboardInterrupt:
        sys.exit(130)
    except (TensorsmithError, OSError, MemoryError) as error:
        print(f"error: {printable(str(error) or 'out of memory')}", file=sys.stderr)
        sys.exit(2)
