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
    offered = [] if words else list(COMMANDS)
    if words and words[0] in COMMANDS:
        import_module(f"tensorsmith.cli.{words[0]}").add_arguments(parser := Parser(""))
        offered = (
            sorted(parser.options) if last.startswith("-") else _VALUES.get(words[-1]) or parser.choices_of(words[-1])
        )
    return [word for word in offered if word.startswith(last)]
