"""Running llama.cpp. Its programs are looked for in LLAMA_CPP_BIN, or else on the PATH."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pytest

# Its defaults round attention's inputs to float16.
_EXACT = ["--flash-attn", "off", "--cache-type-k", "f32", "--cache-type-v", "f32"]


def path_of(program):
    path = shutil.which(program, path=os.environ.get("LLAMA_CPP_BIN"))
    if path is None:
        pytest.skip(f"needs llama.cpp's {program}")
    return Path(path)


def run(program, *arguments):
    """Gives its standard output."""
    command = [path_of(program), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL, timeout=120)
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-2000:]
    return done.stdout.decode(errors="replace")


def evaluated(model, prompt, *options, context=64):
    """The prompt's ids, and the last one's logits. With --embedding, the embeddings."""
    with tempfile.TemporaryDirectory() as folder:
        saving = ["--save-logits", "--logits-output-dir", folder, "--threads", 1, "--ctx-size", context, "--no-warmup"]
        run("llama-debug", "--model", model, "--prompt", prompt, *saving, *_EXACT, *options)
        (ids,) = Path(folder).glob("*-tokens.bin")
        (values,) = set(Path(folder).glob("*.bin")) - {ids}
        return np.fromfile(ids, np.int32), np.fromfile(values, np.float32)


def error(ours, expected):
    return np.linalg.norm(ours - expected) / np.linalg.norm(expected)
