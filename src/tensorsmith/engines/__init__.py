"""A device's memory and kernels."""

from tensorsmith.engines.base import Engine
from tensorsmith.engines.cpu import CPU
from tensorsmith.errors import ArgumentError


def engine_for(device: object) -> Engine:
    """For a name such as "cpu", or a DLPack (device type, id). It never substitutes another device."""
    if device == CPU.dlpack_device or str(device).strip().lower() in ("cpu", "cpu:0"):
        return CPU
    raise ArgumentError(f"there is no engine for the device {device!r}. The devices are: {', '.join(CPU.devices)}.")
