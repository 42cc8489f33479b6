"""The argument parser, and the arguments that several commands share."""

import argparse
import re
from typing import Any, NoReturn

from tensorsmith.errors import ArgumentError

_SELECTION = (
    ("root", "KEY", "take only this subtree, and drop its prefix"),
    ("include", "GLOB", "take only matching names; * crosses dots; repeatable"),
    ("exclude", "GLOB", "leave out matching names; repeatable"),
    ("rename", "REGEX=NEW", "rewrite names, as re.sub does; repeatable"),
)


class Parser(argparse.ArgumentParser):
    def __init__(self, prog: str, description: str | None = None, **options: Any) -> None:
        # An abbreviation that works today would break when an option is added.
        formatter = argparse.RawDescriptionHelpFormatter
        super().__init__(prog, description=description, allow_abbrev=False, formatter_class=formatter, **options)

    def error(self, message: str) -> NoReturn:
        raise ArgumentError(f"{message}. See `{self.prog} --help`.")

    def parse(self, arguments: list[str]) -> argparse.Namespace:
        """Options may come between the positional arguments, and a value may start like a negative number."""
        joined: list[str] = []
        for argument in arguments:
            if joined and re.fullmatch(r"--[a-z-]+", joined[-1]) and re.match(r"-[\d.]", argument):
                argument = f"{joined.pop()}={argument}"
            joined.append(argument)
        return self.parse_intermixed_args(joined)

    def add_examples(self, *examples: str) -> None:
        self.epilog = "examples:\n" + "\n".join(f"  {self.prog} {example}" for example in examples)

    def add_source(self, name: str = "source", metavar: str = "SRC", **options: Any) -> None:
        self.add_argument(name, metavar=metavar, help="a file, a model folder or an index", **options)

    def add_selection(self, side: str = "", *, with_rename: bool = False) -> None:
        """With `side`, the same options for that one of two sources."""
        group = self.add_argument_group(
            f"the same, for {side.upper()} alone" if side else "selection, applied in this order"
        )
        for name, metavar, help in _SELECTION[: None if with_rename else -1]:
            repeated: dict[str, Any] = {} if name == "root" else {"action": "append", "default": []}
            group.add_argument(
                f"--{name}-{side}" if side else f"--{name}", metavar=metavar, help=None if side else help, **repeated
            )

    def add_flag(self, name: str, help: str) -> None:
        self.add_argument(name, action="store_true", help=help)

    def add_pairs(self, name: str, metavar: str, help: str) -> None:
        """A repeatable option whose value is split at its first equals sign."""

        def pair(text: str) -> tuple[str, str]:
            key, equals, value = text.partition("=")
            if not (key and equals):
                raise argparse.ArgumentTypeError(f"expected {metavar}, not {text!r}")
            return key, value

        self.add_argument(name, metavar=metavar, type=pair, action="append", default=[], help=f"{help}; repeatable")

    def add_threads(self) -> None:
        self.add_argument("--threads", metavar="N", type=int, help="worker threads (default: one a core, up to 8)")


def keywords(options: argparse.Namespace, *, without: tuple[str, ...] = ()) -> dict[str, Any]:
    """A command's options have the names of its function's parameters, apart from those that shape the printing."""
    return {name: value for name, value in vars(options).items() if name not in without}
