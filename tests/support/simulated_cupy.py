"""A stand-in for the few parts of CuPy that the engine calls. It runs our kernels on the host, as one thread.

It checks the engine's logic and the kernels' arithmetic. It says nothing about CuPy or a GPU.
"""

import ctypes
import hashlib
import itertools
import subprocess
from contextlib import contextmanager, nullcontext
from types import ModuleType, SimpleNamespace

import numpy as np

HOST_PRELUDE = """
#define __device__
#define __global__
#define __CUDA_ARCH__ 0
static const struct { unsigned x; } blockIdx{0}, threadIdx{0}, blockDim{1}, gridDim{1};
static inline void atomicMin(unsigned long long* at, unsigned long long value) { if (value < *at) *at = value; }
"""


class Pointer:
    def __init__(self, ptr, owner):
        self.ptr, self.owner = ptr, owner

    def __add__(self, offset):
        return Pointer(self.ptr + offset, self.owner)

    def copy_from_host_async(self, address, size, stream):
        ctypes.memmove(self.ptr, address, size)

    def memset_async(self, value, size, stream):
        ctypes.memset(self.ptr, value, size)


class DeviceArray(np.ndarray):
    @property
    def data(self):
        return Pointer(self.ctypes.data, self)

    def get(self, stream, out, blocking):
        out[...] = self

    def set(self, array, stream):
        self[...] = array


class Interface:
    def __init__(self, shape, dtype, pointer, strides):
        self.owner = pointer.owner
        self.__array_interface__ = {"shape": shape, "typestr": np.dtype(dtype).str, "strides": strides, "version": 3}
        self.__array_interface__["data"] = (pointer.ptr, False)


def filled(value):
    def allocate(size, dtype):
        padded = np.full(size + 512, value, dtype)
        return np.ndarray(size, dtype, padded, -padded.ctypes.data % 512).view(DeviceArray)

    return allocate


class Stream(nullcontext):
    handles = itertools.count(1000)

    def __init__(self, non_blocking):
        super().__init__()
        self.ptr, self.waits = next(self.handles), 0

    def record(self, event):
        event.ptr = self.ptr
        return event

    def synchronize(self):
        self.waits += 1


class Pinned(bytearray):
    @property
    def ptr(self):
        return np.frombuffer(self, np.uint8).ctypes.data


class Module:
    def load(self, binary):
        self.library = ctypes.CDLL(binary)

    def get_function(self, name):
        return lambda grid, block, arguments, stream: self.library[name](*map(ctypes.c_uint64, map(int, arguments)))


def modules(folder):
    def compile_using_nvrtc(source, options):
        library = folder / f"{hashlib.sha256(source.encode()).hexdigest()}.so"
        if not library.exists():
            command = ["c++", "-std=c++17", "-shared", "-fPIC", "-x", "c++", "-", "-o", library]
            subprocess.run(command, input=HOST_PRELUDE + source, text=True, check=True)
        return str(library), None

    ordering = []
    runtime = SimpleNamespace(
        ordering=ordering,
        CUDARuntimeError=type("CUDARuntimeError", (RuntimeError,), {}),
        device=0,
        getDeviceCount=lambda: 2,
        pointerGetAttributes=lambda address: SimpleNamespace(device=0),
        streamWaitEvent=lambda stream, event: ordering.append(("wait", stream, event)),
        streamSynchronize=lambda stream: ordering.append(("synchronize", stream)),
    )

    @contextmanager
    def device(index):
        before, runtime.device = runtime.device, index
        yield
        runtime.device = before

    cupy = ModuleType("cupy")
    vars(cupy).update({name: getattr(np, name) for name in np.__all__})
    cupy.zeros, cupy.empty = filled(0), filled(0xAA)
    cupy.ndarray = lambda shape, dtype, pointer, strides=None: np.asarray(
        Interface(shape, dtype, pointer, strides)
    ).view(DeviceArray)
    cupy.cuda = SimpleNamespace(
        runtime=runtime,
        Device=device,
        Stream=Stream,
        Event=lambda disable_timing: SimpleNamespace(synchronize=lambda: None),
        MemoryPool=lambda: SimpleNamespace(malloc=None, free_all_blocks=lambda: None),
        using_allocator=nullcontext,
        alloc_pinned_memory=Pinned,
        UnownedMemory=lambda address, size, owner, index: Pointer(address, owner),
        MemoryPointer=lambda memory, offset: memory + offset,
        function=SimpleNamespace(Module=Module),
    )
    compiler = SimpleNamespace(compile_using_nvrtc=compile_using_nvrtc, CompileException=subprocess.CalledProcessError)
    return {"cupy": cupy, "cupy.cuda.compiler": compiler}
