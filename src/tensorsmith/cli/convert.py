"""`tensorsmith convert`"""

from argparse import Namespace

import tensorsmith as ts
from tensorsmith.base.text import without_secrets
from tensorsmith.cli.options import Parser
from tensorsmith.cli.writing import add_destination, add_writing, run_writing
from tensorsmith.errors import OutputExistsError, StorageError, some_of
from tensorsmith.jobs.options import Changing, Distributing, Reading, declared


def add_arguments(parser: Parser) -> None:
    parser.add_source(nargs="+")
    add_destination(parser)
    parser.add_reading(declared(Reading))
    parser.add_options(declared(Changing), "changing the model")
    add_writing(parser, *declared(Distributing))
    parser.add_examples(
        "model.pt model.safetensors --dtype bfloat16",
        "last.ckpt model.safetensors --root state_dict --exclude '*.ema.*'",
        "old-model/ new-model/ --max-shard-size 2GB",
        "pipeline/ small/ --variant fp16",
        "model/ pruned/ --exclude 'model.layers.3[01].*' --config num_hidden_layers=30",
    )


def run(options: Namespace) -> int:
    try:
        return run_writing(ts.convert, options)
    except StorageError as error:
        # A forgotten DST or an unquoted glob shifts the arguments, and --force would then replace a source.
        is_about_a_name = isinstance(error, OutputExistsError) or isinstance(error.__cause__, FileNotFoundError)
        if not (is_about_a_name and (len(options.source) > 1 or options.last_wins)):
            raise
        sources, output = some_of(list(map(without_secrets, options.source))), without_secrets(options.destination)
        raise StorageError(
            f"{str(error).rstrip('.')}. But check first: the sources are {sources}, and the last argument, {output!r}, "
            f"is the output. A glob needs quotes, and a flag of its own."
        ) from error
