"""Fuzz with atheris: `python fuzz/run.py FOLDER/TARGET -max_total_time=600`, after `fuzz/seeds.py FOLDER`.

An input's first byte chooses a scene, and the rest is that scene's mutated file.
Each new kind of failure is saved as FOLDER/failure-*, and fuzzing goes on.
"""

import pickle
import pkgutil
import random
import resource
import sys
import tempfile
import traceback
from importlib import import_module
from importlib.machinery import PathFinder
from pathlib import Path

import atheris
from mutations import with_one_change

# Ahead of an editable install's finder, whose modules atheris can't instrument. It would then fuzz without coverage.
sys.meta_path.insert(0, PathFinder)

with atheris.instrument_imports(include=["tensorsmith"]):
    for package in ("formats", "models", "quantization", "transforms"):
        path = import_module(f"tensorsmith.{package}").__path__
        for module in pkgutil.walk_packages(path, f"tensorsmith.{package}."):
            import_module(module.name)

CORPUS = Path(sys.argv[1])
SCENES = pickle.loads(CORPUS.with_suffix(".scenes").read_bytes())


def scene_number(data):
    return int.from_bytes(data[:1]) % len(SCENES)


def mutate(data, longest, seed):
    """Most changes to JSON and YAML keep it well-formed. The rest are libFuzzer's own."""
    chance = random.Random(seed)
    changed = chance.random() < 0.75 and with_one_change(SCENES[scene_number(data)].mutated, data[1:], chance)
    return (data[:1] + changed)[:longest] if changed else atheris.Mutate(data, longest)


def try_one(data):
    number = scene_number(data)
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
    flags = [f"-max_len={longest}", "-timeout=60", "-rss_limit_mb=1100"]
    atheris.Setup([*sys.argv, *flags], try_one, custom_mutator=mutate)
    atheris.Fuzz()
