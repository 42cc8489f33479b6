"""Run the benchmarks and print a Markdown table. Keep the machine otherwise idle."""

import argparse
import tempfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import block_encoders
import comparing
import consolidating
import converting
import dequantizing
import exporting
import formats
import frontier
import harness
import in_memory
import merging
import opening
import quantizing
import remote
import scale
import tracking

SUITES = {
    "converting": converting.rows,
    "comparing": comparing.rows,
    "tracking": tracking.rows,
    "consolidating": consolidating.rows,
    "dequantizing": dequantizing.rows,
    "quantizing": quantizing.rows,
    "merging": merging.rows,
    "exporting": exporting.rows,
    "block-encoders": block_encoders.rows,
    "formats": formats.rows,
    "opening": opening.rows,
    "frontier": frontier.rows,
    "remote": remote.rows,
    "in-memory": in_memory.rows,
    "casts": in_memory.other_casts,
    "scale": scale.rows,
}


def run_suite(suite, options):
    for row in SUITES[suite](options.data):
        if options.only in row.work:
            print(harness.measure(row, options.rounds), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--suite", action="append", choices=SUITES, help="the default is all but scale, which needs 60 GB"
    )
    parser.add_argument("--only", default="", help="run the rows whose description contains this")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--data", type=Path, default=Path(tempfile.gettempdir(), "tensorsmith-benchmarks"))
    options = parser.parse_args()
    options.data.mkdir(parents=True, exist_ok=True)
    print(harness.HEADER, flush=True)
    for suite in options.suite or [name for name in SUITES if name != "scale"]:
        # In a process that has freed much, malloc would hand the peers pages that are already mapped.
        with ProcessPoolExecutor(1, get_context("spawn")) as fresh:
            fresh.submit(run_suite, suite, options).result()


if __name__ == "__main__":
    main()
