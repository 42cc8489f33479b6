"""The arguments that several commands share."""

from typing import Annotated

from typer import Argument, Option

from tensorsmith.errors import ArgumentError

_SELECTION = "Selection"

Source = Annotated[
    str, Argument(metavar="SRC", help="A file, a model folder or an index.", show_default=False)
]
Root = Annotated[
    str | None,
    Option(metavar="KEY", help="Take only this subtree, and drop its prefix.", rich_help_panel=_SELECTION),
]
Include = Annotated[
    list[str] | None,
    Option(
        metavar="GLOB",
        help="Take only matching names; * crosses dots. Repeatable.",
        rich_help_panel=_SELECTION,
    ),
]
Exclude = Annotated[
    list[str] | None,
    Option(metavar="GLOB", help="Leave out matching names. Repeatable.", rich_help_panel=_SELECTION),
]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
Threads = Annotated[
    int | None, Option(metavar="N", help="Worker threads. The default is one a core, up to 8.")
]


def pairs(option: str, form: str, given: list[str] | None) -> list[tuple[str, str]]:
    """Split each `KEY=VALUE` at its first equals sign."""
    for text in given or ():
        if "=" not in text[1:]:
            raise ArgumentError(f"{option} takes {form}, not {text!r}")
    return [(key, value) for key, _, value in (text.partition("=") for text in given or ())]
