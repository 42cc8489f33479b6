"""The argument parser, and the arguments that several commands share."""

import argparse
import re
from collections.abc import Iterable
from typing import Any, NoReturn

from tensorsmith.base.text import without_secrets
from tensorsmith.errors import ArgumentError, suggestion

# The options of `tensorsmith.open`, in the order in which they apply. One without a metavar is a flag.
READING = {
    "dequantize": ("", "decode quantised weights, to float32"),
    "densify": ("", "allow sparse tensors to be written as dense ones"),
    "root": ("KEY", "take only this subtree, and drop its prefix"),
    "include": ("GLOB", "take only matching names; * crosses dots; repeatable"),
    "exclude": ("GLOB", "leave out matching names; repeatable"),
    "rename": ("REGEX=NEW", "rewrite names, as re.sub does; repeatable"),
    "permute": ("GLOB=1,0", "reorder the axes of matching tensors; repeatable"),
}
SELECTION = ("root", "include", "exclude")


class Parser(argparse.ArgumentParser):
    def __init__(self, prog: str, description: str | None = None, **options: Any) -> None:
        # An abbreviation that works today would break when an option is added.
        formatter = argparse.RawDescriptionHelpFormatter
        super().__init__(prog, description=description, allow_abbrev=False, formatter_class=formatter, **options)

    @property
    def options(self) -> list[str]:
        return list(self._option_string_actions)

    def choices_of(self, option: str) -> list[str]:
        return list(self._option_string_actions[option].choices or ()) if option in self.options else []

    def error(self, message: str) -> NoReturn:
        raise ArgumentError(f"{without_secrets(message)}. See `{self.prog} --help`.")

    def parse(self, arguments: list[str]) -> argparse.Namespace:
        """Options may come between the positional arguments, and a value may start like a negative number."""
        joined: list[str] = []
        for argument in arguments:
            if joined and re.fullmatch(r"--[a-z-]+", joined[-1]) and re.match(r"-[\d.]", argument):
                argument = f"{joined.pop()}={argument}"
            joined.append(argument)
        options, unknown = self.parse_known_intermixed_args(joined)
        if unknown:
            name = unknown[0].partition("=")[0]
            is_output = name in ("-o", "--out", "--output") and "destination" in options
            hint = " The output is the argument DST, with no flag." if is_output else suggestion(name, self.options)
            raise ArgumentError(
                f"unrecognized arguments: {without_secrets(' '.join(unknown))}.{hint} See `{self.prog} --help`."
            )
        return options

    def add_examples(self, *examples: str) -> None:
        self.epilog = "examples:\n" + "\n".join(f"  {self.prog} {example}" for example in examples)

    def add_source(self, name: str = "source", metavar: str = "SRC", **options: Any) -> None:
        self.add_argument(name, metavar=metavar, help="a file, a folder, an index or a URL", **options)

    def add_reading(self, names: Iterable[str] = READING, side: str = "") -> None:
        """With `side`, the options are for that one of two sources."""
        group = self.add_argument_group(f"for {side.upper()} alone" if side else "reading, in this order")
        for name in names:
            metavar, help = READING[name]
            kind: dict[str, Any] = {"metavar": metavar} if metavar else {"action": "store_true"}
            if metavar and name != "root":
                kind |= {"action": "append", "default": []}
            group.add_argument(f"--{name}-{side}" if side else f"--{name}", help=None if side else help, **kind)

    def add_flag(self, name: str, help: str) -> None:
        self.add_argument(name, action="store_true", help=help)

    def add_pairs(self, name: str, metavar: str, help: str) -> None:
        """A repeatable option whose value is split at its first equals sign."""

        def pair(text: str) -> tuple[str, str]:
            key, equals, value = text.partition("=")
            if not (key and equals):
                raise argparse.ArgumentTypeError(f"expected KEY=VALUE, not {text!r}")
            return key, value

        self.add_argument(name, metavar=metavar, type=pair, action="append", default=[], help=f"{help}; repeatable")

    def add_scheduler(self) -> None:
        self.add_argument("--scheduler", metavar="ADDRESS", help="run on the Dask cluster with this scheduler")

    def add_threads(self) -> None:
        self.add_argument("--threads", metavar="N", type=int, help="worker threads (default: one a core, up to 8)")


def keywords(options: argparse.Namespace, *, without: tuple[str, ...] = ()) -> dict[str, Any]:
    """A command's options have the names of its function's parameters, apart from those that shape the printing."""
    return {name: value for name, value in vars(options).items() if name not in without}
