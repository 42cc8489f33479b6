"""`tensorsmith convert`"""

from argparse import Namespace

import tensorsmith as ts
from tensorsmith.cli.options import Parser
from tensorsmith.cli.writing import add_by_task, add_destination, run_writing, suspecting_shifted_arguments
from tensorsmith.jobs.options import Converting


def add_arguments(parser: Parser) -> None:
    parser.add_source(nargs="+")
    add_destination(parser)
    add_by_task(parser, Converting)
    parser.usage = "%(prog)s SRC [SRC ...] DST [options]"
    parser.add_examples(
        "model.pt model.safetensors --dtype bfloat16",
        "last.ckpt model.safetensors --root state_dict --exclude '*.ema.*'",
        "old-model/ new-model/ --max-shard-size 2GB",
        "base/ model.gguf --lora adapter/ --quantize q4_k_m",
        "pipeline/ small/ --variant fp16",
        "model/ pruned/ --exclude 'model.layers.3[01].*' --config num_hidden_layers=30",
    )


def run(options: Namespace) -> int:
    with suspecting_shifted_arguments(options.source, options.destination, is_likely=options.last_wins):
        return run_writing(ts.convert, options)
