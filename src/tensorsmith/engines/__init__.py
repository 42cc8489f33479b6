"""A device's memory and kernels."""

import re

from tensorsmith.engines.base import DLPACK_CUDA, Engine
from tensorsmith.engines.cpu import CPU
from tensorsmith.errors import ArgumentError

_DLPACK_NAMES = {1: "cpu", DLPACK_CUDA: "cuda", 3: "cpu", 13: "cuda"}  # 3 is pinned host memory, 13 is managed


def engine_for(device: object, preferred: Engine = CPU) -> Engine:
    """For a name such as "cuda:0", or a DLPack (type, id): `preferred` if it is on that device.

    It never substitutes another device.
    """
    if isinstance(device, tuple) and device[0] in _DLPACK_NAMES:
        device = f"{_DLPACK_NAMES[device[0]]}:{device[1]}"
    name = re.fullmatch(r"(cpu|cuda)(?::(\d+))?", str(device).strip().lower())
    if not name:
        raise ArgumentError(f"there is no engine for the device {device!r}. Devices are 'cpu', 'cuda:0' and so on.")
    if name[1] == "cpu":
        return CPU
    if preferred.dlpack_device == (DLPACK_CUDA, index := int(name[2] or 0)):
        return preferred
    from tensorsmith.engines.cuda import default_engine

    return default_engine(index)
