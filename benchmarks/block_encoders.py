"""GGUF's block encoders against ggml's, each on one thread. ggml is found beside the programs in LLAMA_CPP_BIN."""

import ctypes
import os
import shutil
from functools import partial
from pathlib import Path

import gguf
import ml_dtypes
import numpy as np
from harness import Row, call

from tensorsmith.dtype import DTYPES
from tensorsmith.engines import kernels

SHAPE = 2048, 2048
K_QUANTS = ["q2_k", "q3_k", "q4_k", "q5_k", "q6_k"]
OTHERS = ["iq4_xs", "iq4_nl", "q4_0", "q4_1", "q5_0", "q5_1", "q8_0"]


def _quantize_chunk():
    """ggml's function, or None."""
    program = shutil.which("llama-quantize", path=os.environ.get("LLAMA_CPP_BIN"))
    libraries = sorted(Path(program).resolve().parent.parent.glob("*/libggml-base.*")) if program else []
    if not libraries:
        return None
    function = ctypes.CDLL(str(libraries[0])).ggml_quantize_chunk
    function.argtypes = [ctypes.c_int, *[ctypes.c_void_p] * 2, *[ctypes.c_int64] * 3, ctypes.c_void_p]
    return function


def _row(name, values, importance=None):
    dtype = DTYPES[name]
    out = np.zeros(dtype.nbytes(values.size), np.uint8)
    if importance is None:
        ours = partial(kernels.cast, values.data, DTYPES["float32"], out.data, dtype, saturate=False)
    else:
        ours = partial(kernels.weighted_cast, values.data, importance.data, out.data, dtype)

    peers = {}
    if quantize_chunk := _quantize_chunk():
        kind = gguf.GGMLQuantizationType[name.upper()]
        weights = None if importance is None else importance.ctypes
        peers["ggml"] = call(partial(quantize_chunk, kind, values.ctypes, out.ctypes, 0, *SHAPE, weights))
    work = f"Encode 4M values as {name.upper()}{'' if importance is None else ' with an imatrix'}, one thread"
    return Row(work, call(ours), peers, target=6 if name in K_QUANTS else None)


def rows(folder):
    random = np.random.default_rng(0)
    values = random.normal(0, 0.02, SHAPE).astype(ml_dtypes.bfloat16).astype(np.float32)
    importance = random.lognormal(size=SHAPE[1]).astype(np.float32)
    for name in K_QUANTS + OTHERS:
        yield _row(name, values)
    yield _row("q4_k", values, importance)
