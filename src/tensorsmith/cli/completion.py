"""Words for bash's `complete -C`. Given none, the shell offers file names."""

from importlib import import_module

from tensorsmith.cli.names import COMMANDS
from tensorsmith.cli.options import Parser
from tensorsmith.dtype import DTYPES
from tensorsmith.formats import BUILT_IN
from tensorsmith.quantization.encoding import ENCODINGS
from tensorsmith.transforms.blocks.mixes import MIXES

# Of the options that accept more spellings than are worth offering.
_VALUES = {
    "--dtype": [name for name, dtype in DTYPES.items() if dtype.is_floating_point],
    "--quantize": [*ENCODINGS, *MIXES],
    "--format": [format.name for format in BUILT_IN if format.writer],
}


def completions(line: str) -> list[str]:
    words, last = line.split()[1:], ""
    if words and not line.endswith(" "):
        last = words.pop()
    return [word for word in _offered(words, is_option=last.startswith("-")) if word.startswith(last)]


def _offered(words: list[str], *, is_option: bool) -> list[str]:
    """What may follow these whole words."""
    if not words:
        return list(COMMANDS)
    if words[0] not in COMMANDS:
        return []
    parser = Parser("")
    import_module(f"tensorsmith.cli.{words[0]}").add_arguments(parser)
    if is_option:
        return sorted(parser.options)
    return _VALUES.get(words[-1]) or parser.choices_of(words[-1])
