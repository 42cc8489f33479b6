"""The argument parser, and the arguments that several commands share."""

import argparse
import re
from collections.abc import Iterable
from typing import Any, NoReturn

from tensorsmith.base.text import without_secrets
from tensorsmith.errors import ArgumentError, near, suggestion
from tensorsmith.jobs.options import OPTIONS, Option, Reading, declared

SELECTION = ("root", "include", "exclude")
_READING_ONE_SOURCE = [name for name in declared(Reading) if name != "last_wins"]
# What other tools call our options.
_OTHER_WORDS = {
    "tree": ["depth"],
    "overwrite": ["force"],
    "f": ["force"],
    "filter": ["include"],
    "skip": ["exclude"],
    "precision": ["dtype"],
    "half": ["dtype"],
    "fp16": ["dtype"],
    "bf16": ["dtype"],
    "outtype": ["dtype"],
    "bits": ["quantize"],
    "adapter": ["lora"],
    "jobs": ["threads"],
    "j": ["threads"],
    "workers": ["threads"],
    "tolerance": ["rtol"],
    "verbose": ["all", "unfold"],
}


class Parser(argparse.ArgumentParser):
    def __init__(self, prog: str, description: str | None = None, **options: Any) -> None:
        # An abbreviation that works today would break when an option is added.
        formatter = argparse.RawDescriptionHelpFormatter
        super().__init__(prog, description=description, allow_abbrev=False, formatter_class=formatter, **options)
        self.suggest_on_error = False  # or from Python 3.15, argparse's suggestion would stand beside ours

    @property
    def options(self) -> list[str]:
        return list(self._option_string_actions)

    def choices_of(self, option: str) -> list[str]:
        return list(self._option_string_actions[option].choices or ()) if option in self.options else []

    def error(self, message: str, hint: str = "") -> NoReturn:
        raise ArgumentError(f"{without_secrets(message)}.{hint} See `{self.prog} --help`.")

    def _check_value(self, action: argparse.Action, value: Any) -> None:
        """argparse's check of a command or a choice, with the same suggestion on any Python."""
        try:
            super()._check_value(action, value)
        except argparse.ArgumentError as error:
            self.error(str(error), suggestion(str(value).lower(), action.choices or ()))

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
            hint = " The output is the argument DST, with no flag." if is_output else self._suggestion(name)
            # An unknown flag's value is taken for a positional argument, and a sound one is then left over.
            flags = [argument for argument in unknown if argument.startswith("-")]
            self.error(f"unrecognized arguments: {' '.join(flags or unknown)}", hint)
        return options

    def _suggestion(self, flag: str) -> str:
        """The dashes are left off, since every flag is alike in those."""
        meant = [f"--{name}" for name in _OTHER_WORDS.get(flag.lstrip("-"), ())]
        meant += [known for known in self.options if len(flag) > len("--xy") and known.startswith(flag)]
        meant += [f"--{name}" for name in near(flag.lstrip("-"), (known.lstrip("-") for known in self.options))]
        return next((f" Did you mean {each!r}?" for each in meant if each in self.options), "")

    def add_examples(self, *examples: str) -> None:
        self.epilog = "examples:\n" + "\n".join(f"  {self.prog} {example}" for example in examples)

    def add_source(self, name: str = "source", metavar: str = "SRC", **options: Any) -> None:
        self.add_argument(name, metavar=metavar, help="a file, a folder, an index or a URL", **options)

    def add_flag(self, name: str, help: str) -> None:
        self.add_argument(name, action="store_true", help=help)

    def add_options(self, names: Iterable[str], title: str | None = None, side: str = "") -> None:
        """From their declarations. With `side`, the options are for that one of two sources."""
        group = self.add_argument_group(title) if title else self
        for name in names:
            option, flag = OPTIONS[name], f"{name}_{side}" if side else name
            help = option.help + ("; repeatable" if option.kind.form in ("repeated", "pairs") else "")
            group.add_argument(f"--{flag.replace('_', '-')}", help=None if side else help, **_form_of(option))

    def add_reading(self, names: Iterable[str] = _READING_ONE_SOURCE) -> None:
        self.add_options(names, "reading, in this order")


class _AddPair(argparse.Action):
    """Collects KEY=VALUE, split at the first equals sign, into a mapping."""

    def __call__(self, parser: object, options: argparse.Namespace, text: Any, flag: str | None = None) -> None:
        key, equals, value = text.partition("=")
        if not (key and equals):
            raise argparse.ArgumentError(self, f"expected KEY=VALUE, not {text!r}")
        pair = {key: OPTIONS[self.dest].kind.from_text(value)}
        setattr(options, self.dest, (getattr(options, self.dest) or {}) | pair)


def _form_of(option: Option) -> dict[str, Any]:
    kind = option.kind
    forms: dict[str, dict[str, Any]] = {
        "flag": {"action": "store_true"},
        "value": {"metavar": option.metavar, "type": kind.from_text, "choices": kind.choices, "default": kind.default},
        "repeated": {"metavar": option.metavar, "action": "append", "default": []},
        "pairs": {"metavar": option.metavar, "action": _AddPair},
    }
    return forms[kind.form]


def keywords(options: argparse.Namespace, *, without: tuple[str, ...] = ()) -> dict[str, Any]:
    """A command's options have the names of its function's parameters, apart from those that shape the printing."""
    return {name: value for name, value in vars(options).items() if name not in without}
