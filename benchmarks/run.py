"""Run the benchmarks, and print their rows or write them into docs/performance.md. Keep the machine otherwise idle."""

import argparse
import os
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
import tables
import tracking

PEERS = ("LLAMA_CPP_BIN", "LLAMA_CPP_SOURCE", "LLMCOMPRESSOR_PYTHON", "MERGEKIT_YAML")  # variables that find them
SUITES = {
    "exporting": exporting.rows,
    "quantizing": quantizing.rows,
    "dequantizing": dequantizing.rows,
    "merging": merging.rows,
    "consolidating": consolidating.rows,
    "converting": converting.rows,
    "comparing": comparing.rows,
    "tracking": tracking.rows,
    "frontier": frontier.rows,
    "opening": opening.rows,
    "formats": formats.rows,
    "remote": remote.rows,
    "block-encoders": block_encoders.rows,
    "in-memory": in_memory.rows,
    "casts": in_memory.casts,
    "scale": scale.rows,
}


def run_suite(suite, options):
    results = []
    with tempfile.TemporaryDirectory() as scratch:
        for row in SUITES[suite](options.data or Path(scratch)):
            if options.only in row.work:
                results.append(harness.measure(row, options.rounds))
                print(tables.row(results[-1]), flush=True)
    if options.write:
        tables.write(suite, (tables.matrix if suite == "casts" else tables.table)(results))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--suite", action="append", choices=SUITES, help="the default is all but scale, which needs 60 GB"
    )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--data", type=Path, help="keep the inputs here; otherwise each suite deletes its own")
    part_or_page = parser.add_mutually_exclusive_group()
    part_or_page.add_argument("--only", default="", help="run the rows whose description contains this")
    part_or_page.add_argument("--write", action="store_true", help="replace each suite's table in the manual")
    options = parser.parse_args()
    if options.write and (missing := [name for name in PEERS if name not in os.environ]):
        parser.error(
            f"the tables would lose peers without {', '.join(missing)}. The manual's method says how to set them"
        )
    if options.data:
        options.data.mkdir(parents=True, exist_ok=True)
    for suite in options.suite or [name for name in SUITES if name != "scale"]:
        # In a process that has freed much, malloc would hand the peers pages that are already mapped.
        with ProcessPoolExecutor(1, get_context("spawn")) as fresh:
            fresh.submit(run_suite, suite, options).result()


if __name__ == "__main__":
    main()
