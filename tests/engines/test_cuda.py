"""What is particular to the CUDA engine. The Tensor and Manager tests run on it too, where there is a GPU."""

import ctypes
import shutil
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from oracles import assert_holds, assert_same, random_array

import tensorsmith as ts
from tensorsmith.base.layout import Layout
from tensorsmith.dtype import DTYPES
from tensorsmith.engines import cuda
from tensorsmith.engines.cuda import launches

TYPES = list(launches.SCALAR_TYPES)
# Every dtype once on each side, and every pair of the wide types that they pass through.
PAIRS = [
    *zip(TYPES, TYPES[7:] + TYPES[:7], strict=True),
    ("float64", "float32"),
    ("float32", "float64"),
    ("float32", "bfloat16"),
]


@pytest.fixture(params=["simulated", "real"])
def gpu(request):
    if request.param == "simulated":
        request.getfixturevalue("simulated_cuda")
    try:
        manager = ts.Manager(device="cuda")
    except ts.TensorsmithError as error:
        pytest.skip(str(error))
    with manager:
        yield manager


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs a CUDA compiler")
@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
def test_the_kernels_compile(tmp_path, architecture):
    wanted = [launches.cast(0, DTYPES[a], 0, DTYPES[b], 4, False, 0) for a, b in PAIRS]
    wanted += [*launches.copy(0, Layout.column_major((2, 3, 4)), 0, Layout.row_major((2, 3, 4)), 2)]
    wanted += [launches.copy_runs(0, 0, 32, 16, 0, 2)]
    # One file, since starting the compiler is slow. Each kernel gets a namespace and a name of its own.
    source = "".join(
        f"namespace n{n} {{\n#define kernel kernel{n}\n{launches.source_of(launch.definitions)}\n"
        "}\n#undef kernel\n#undef TS_CAST\n#undef TS_COPY\n#undef TS_RUNS\n"
        for n, launch in enumerate(wanted)
    )
    (tmp_path / "all.cu").write_text(source)
    subprocess.run(
        ["nvcc", "-cubin", f"-arch={architecture}", *launches.COMPILER_OPTIONS, "-w", "all.cu"],
        cwd=tmp_path,
        check=True,
    )
    assert f"kernel{len(wanted) - 1}".encode() in (tmp_path / "all.cubin").read_bytes()


@pytest.mark.parametrize(("source", "target"), PAIRS)
def test_casts_give_the_cpu_s_bits(gpu, source, target):
    random = np.random.default_rng(0).integers(256, size=DTYPES[source].nbytes(2**16), dtype=np.uint8)
    patterns = np.arange(2**16, dtype=np.uint16) if DTYPES[source].itemsize == 2 else random
    on_host = ts.asarray(patterns.tobytes(), source)
    for overflow in ("ieee", "saturate"):
        assert (
            gpu.asarray(on_host).astype(target, overflow=overflow).tobytes()
            == on_host.astype(target, overflow=overflow).tobytes()
        )


def test_an_overflow_is_named(gpu):
    with pytest.raises(OverflowError, match=r"holds 1e\+300"):
        gpu.asarray([0, 1e300, -1e301, 0]).astype("float32")


def test_strided_copies_and_rows(gpu):
    array = random_array([2] * 8 + [3], "float16")
    on_device = gpu.asarray(array)
    assert_same(on_device.T[::-1].copy(), array.T[::-1])
    assert_same(
        on_device.reshape(32, 24).copy_rows([(30, 32), (5, 5), (1, 4)]), array.reshape(32, 24)[[30, 31, 1, 2, 3]]
    )


def test_loading_and_saving_stream_through_the_device(gpu, tmp_path):
    state = {"w": torch.randn(2000, 1500).T, "ids": torch.arange(4)}
    torch.save(state, tmp_path / "a.pt")
    loaded = gpu.load(tmp_path / "a.pt", dtype="bf16")
    assert (loaded["w"].device, loaded["w"].stream, gpu.live_bytes) == ("cuda:0", gpu.engine.stream, 6_000_032)
    ts.save(loaded, tmp_path / "b.safetensors")
    assert_holds(tmp_path / "b.safetensors", {**state, "w": state["w"].bfloat16()})
    assert (loaded["ids"].to("cpu").device, loaded["ids"].to("cuda") is loaded["ids"]) == ("cpu", True)


def test_exchange_orders_streams_as_the_specifications_say(simulated_cuda):
    tensor, ordering = (
        ts.Manager(device="cuda").asarray(np.arange(6).reshape(2, 3)).T,
        simulated_cuda.cuda.runtime.ordering,
    )
    for stream in (None, 2, 77, -1, tensor.stream):
        tensor.__dlpack__(stream=stream)
    assert ordering == [("wait", consumer, tensor.stream) for consumer in (1, 2, 77)]
    with pytest.raises(BufferError, match="stream 0"):
        tensor.__dlpack__(stream=0)

    described = tensor.__cuda_array_interface__
    assert described == {
        "version": 3,
        "shape": (3, 2),
        "typestr": "<i8",
        "data": (tensor.data_ptr, False),
        "strides": (8, 24),
        "stream": tensor.stream,
    }
    other = ts.Manager(device="cuda")
    ordering.clear()
    by_interface = other.asarray(SimpleNamespace(__cuda_array_interface__=described))
    by_dlpack = other.asarray(SimpleNamespace(__dlpack__=tensor.__dlpack__, __dlpack_device__=tensor.__dlpack_device__))
    assert ordering == [("synchronize", tensor.stream), ("wait", other.engine.stream, tensor.stream)]
    assert by_interface.data_ptr == by_dlpack.data_ptr == tensor.data_ptr
    by_dlpack.close()
    assert other.engine._stream.waits == 1  # before the producer may free it
    assert not hasattr(ts.asarray([1]), "__cuda_array_interface__")


def test_a_producer_is_asked_while_its_own_device_is_current(simulated_cuda):
    """torch refuses to export from any other."""
    tensor, current = ts.Manager(device="cuda:1").asarray([1, 2]), []

    def export(**options):
        current.append(simulated_cuda.cuda.runtime.device)
        return tensor.__dlpack__(**options)

    imported = ts.asarray(SimpleNamespace(__dlpack__=export, __dlpack_device__=tensor.__dlpack_device__))
    assert (current, simulated_cuda.cuda.runtime.device, imported.device) == ([1], 0, "cuda:1")


def dlpack_flags(capsule):
    """DLManagedTensorVersioned has a version, a context and a deleter before them."""
    pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    return ctypes.c_uint64.from_address(pointer(capsule, b"dltensor_versioned") + 24).value


def test_dlpack_says_that_an_export_to_the_host_is_a_copy(gpu):
    tensor, read_only, is_copied = gpu.asarray([1.0, 2.0]), 1, 2
    assert dlpack_flags(tensor.__dlpack__(max_version=(1, 0))) == 0
    assert dlpack_flags(tensor.__dlpack__(max_version=(1, 0), dl_device=(1, 0))) == read_only | is_copied
    assert dlpack_flags(tensor.__dlpack__(max_version=(1, 0), dl_device=(1, 0), copy=True)) == is_copied
    assert np.from_dlpack(tensor, device="cpu").tolist() == [1, 2]


def test_a_kernel_that_does_not_compile_is_a_device_error(gpu):
    with pytest.raises(ts.TensorsmithError, match="compile"):
        cuda._kernel(0, "#error this compiler is too old")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU, and a build of torch for it")
def test_exchange_with_torch_waits_for_queued_work():
    with ts.Manager(device="cuda") as gpu, torch.cuda.stream(torch.cuda.Stream()):
        for value in range(1, 4):  # the first round compiles kernels, which hides a missing wait
            theirs = torch.zeros(2**26, device="cuda")
            torch.cuda._sleep(200_000_000)
            theirs.fill_(value)
            ours = gpu.asarray(theirs)
            halves = ours.astype("float16", overflow="ieee")
            with torch.cuda.stream(torch.cuda.Stream()):
                back = torch.from_dlpack(halves)
                assert (ours.data_ptr, back.data_ptr()) == (theirs.data_ptr(), halves.data_ptr)
                assert back.eq(value).all().item()


def test_exchange_with_cupy():
    cupy = pytest.importorskip("cupy")
    if not cupy.is_available():
        pytest.skip("needs a GPU")
    theirs = cupy.arange(6).reshape(2, 3).T
    ours = ts.asarray(theirs)
    assert cupy.asarray(ours).data.ptr == cupy.from_dlpack(ours).data.ptr == theirs.data.ptr
    assert ours.tolist() == theirs.tolist()


@pytest.mark.parametrize(("status", "cause"), [(None, r"CuPy.*\[cuda12\]"), (35, "driver"), (100, "no GPU")])
def test_what_is_missing_is_named(simulated_cuda, monkeypatch, status, cause):
    def fail():
        (error := simulated_cuda.cuda.runtime.CUDARuntimeError()).status = status
        raise error

    simulated_cuda.cuda.runtime.getDeviceCount = fail
    if status is None:
        monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(ts.TensorsmithError, match=cause):
        ts.asarray([1]).to("cuda")
