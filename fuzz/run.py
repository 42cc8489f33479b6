"""Fuzz with atheris: `python fuzz/run.py FOLDER/TARGET -max_total_time=600`, after `fuzz/seeds.py FOLDER`.

An input's first byte chooses a scene, and the rest is that scene's mutated file.
Each new kind of failure is saved as FOLDER/failure-*, and fuzzing goes on.
"""

import pickle
import pkgutil
import resource
import sys
import tempfile
import traceback
from importlib import import_module
from pathlib import Path

import atheris

PARSERS = [f"tensorsmith.{name}" for name in ("core.nesting", "formats", "storage", "models", "quantization")]

with atheris.instrument_imports(include=PARSERS):
    from tensorsmith import formats

    for module in pkgutil.walk_packages(formats.__path__, f"{formats.__name__}."):
        import_module(module.name)
    import_module("tensorsmith.quantization.decoding")

CORPUS = Path(sys.argv[1])
SCENES = pickle.loads(CORPUS.with_suffix(".scenes").read_bytes())


def try_one(data):
    number = int.from_bytes(data[:1]) % len(SCENES)
    try:
        SCENES[number].exercise(Path(scratch, str(number)), data[1:])
    except Exception as error:
        frame = [frame for frame in traceback.extract_tb(error.__traceback__) if "tensorsmith" in frame.filename][-1]
        kind = f"{CORPUS.name}-{type(error).__name__}-{Path(frame.filename).stem}-{frame.lineno}"
        if not (path := CORPUS.with_name(f"failure-{kind}")).exists():
            path.write_bytes(data)
            traceback.print_exc()


with tempfile.TemporaryDirectory(dir=CORPUS.parent) as scratch:
    for number, scene in enumerate(SCENES):
        scene.set_up(Path(scratch, str(number)))
    longest = max(len(scene.seed) for scene in SCENES) + 1024
    resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30))
    atheris.Setup([*sys.argv, f"-max_len={longest}", "-timeout=60", "-rss_limit_mb=1100"], try_one)
    atheris.Fuzz()
