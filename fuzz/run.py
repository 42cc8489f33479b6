"""Fuzz with atheris: `python fuzz/run.py FOLDER/TARGET -max_total_time=600`, after `fuzz/seeds.py FOLDER`.

Each new kind of failure is saved as FOLDER/failure-*, and fuzzing goes on.
"""

import sys
import traceback
from importlib import import_module
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["tensorsmith"]):
    from target import exercise

    from tensorsmith import formats

    for format in formats.BUILT_IN:
        import_module(format.reader or format.writer)
    for module in ("jobs.encoding", "formats.pytorch.compact", "formats.pytorch.tar", "storage.archive"):
        import_module(f"tensorsmith.{module}")


def try_one(data):
    try:
        exercise(data)
    except Exception as error:
        frame = [frame for frame in traceback.extract_tb(error.__traceback__) if "tensorsmith" in frame.filename][-1]
        path = Path(sys.argv[1]).with_name(f"failure-{type(error).__name__}-{Path(frame.filename).stem}-{frame.lineno}")
        if not path.exists():
            path.write_bytes(data)


atheris.Setup([*sys.argv, "-max_len=4096", "-timeout=20", "-rss_limit_mb=1024"], try_one)
atheris.Fuzz()
