"""A file that changes after it was opened is an error on every path to its values. An export is private."""

import os
import resource
import subprocess
import sys

import numpy as np
import pytest
import safetensors.torch
import torch
from oracles import assert_same

import tensorsmith as ts

SIZES = {"small": 6, "large": 100_000}
READS = {
    "save": lambda tensor, folder: ts.save({"w": tensor}, folder / "out.safetensors", verify=True),
    "encode": lambda tensor, _: ts.encode({"w": tensor}, "safetensors"),
    "copy": lambda tensor, _: tensor.copy(),
    "cast": lambda tensor, _: tensor[::2].astype("float64").tobytes(),
    "item": lambda tensor, _: tensor.item(3),
    "diff": lambda tensor, _: ts.diff({"w": tensor}, {"w": np.zeros(tensor.shape)}),
    "equals": lambda tensor, _: tensor.equals(np.zeros(tensor.shape)),
    "concatenate": lambda tensor, _: ts.concatenate([tensor, tensor]).copy(),
    "numpy": lambda tensor, _: tensor.numpy(),
    "dlpack": lambda tensor, _: torch.from_dlpack(tensor),
    "buffer": lambda tensor, _: memoryview(tensor),
}
EXPORTS = {
    "dlpack": torch.from_dlpack,
    "numpy": lambda tensor: torch.from_numpy(tensor.numpy()),
    "buffer": lambda tensor: torch.frombuffer(memoryview(tensor), dtype=torch.float32),
}


@pytest.fixture(params=SIZES)
def values(request):
    return torch.arange(SIZES[request.param], dtype=torch.float32)


@pytest.mark.parametrize("read", READS)
@pytest.mark.parametrize("change", ["rewritten", "truncated"])
def test_a_file_that_changed_is_never_read(tmp_path, values, read, change):
    safetensors.torch.save_file({"w": values}, path := tmp_path / "a.safetensors")
    os.utime(path, (0, 0))  # a file system's clock may not have ticked by the second write
    tensor = ts.open(path)["w"]
    tensor.numpy()  # an earlier export must not vouch for a later one
    path.write_bytes(safetensors.torch.save({"w": -values}) if change == "rewritten" else b"")
    with pytest.raises(ts.TensorsmithError, match="changed while"):
        READS[read](tensor, tmp_path)
    assert os.listdir(tmp_path) == ["a.safetensors"]


def test_a_file_that_is_replaced_by_a_rename_still_gives_what_was_opened(tmp_path, values):
    ts.save({"w": values}, path := tmp_path / "a.safetensors")
    tensor = ts.open(path)["w"]
    ts.save({"w": -values}, path, force=True)
    assert_same(tensor, values)
    assert torch.equal(torch.from_dlpack(tensor), values)


@pytest.mark.filterwarnings("ignore:The given (NumPy array|buffer) is not writable")
@pytest.mark.parametrize("export", EXPORTS)
def test_a_write_through_one_export_shows_in_no_other(tmp_path, values, export):
    torch.save({"w": values, "tail": values[2:]}, path := tmp_path / "a.pt")
    checkpoint = ts.open(path)
    earlier, written = checkpoint["w"].numpy(), EXPORTS[export](checkpoint["w"]).zero_()
    assert not written.any()
    for found in (earlier, checkpoint["w"].numpy(), checkpoint["w"].copy().numpy()):
        np.testing.assert_array_equal(found, values)
    np.testing.assert_array_equal(checkpoint["tail"][::-1].numpy(), values[2:].flip(0))


def test_exports_outlive_their_checkpoint_and_hold_no_descriptors(tmp_path):
    ts.save({"w": (array := np.arange(100_000.0))}, path := tmp_path / "a.safetensors")
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + 500, limits[1]))
    try:
        with ts.open(path) as checkpoint:
            exports = [np.asarray(checkpoint["w"][start:], copy=False) for start in range(1000)]
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert [each[0] for each in exports] == list(array[:1000])


@pytest.mark.skipif(not os.path.exists("/proc/self/maps"), reason="counts maps as Linux lists them")
def test_only_a_large_export_is_a_map_which_goes_with_its_array(tmp_path, monkeypatch):
    def maps():
        with open("/proc/self/maps") as listing:
            return listing.read().count(str(path))

    ts.save({"w": np.ones((100, 1000))}, path := tmp_path / "a.safetensors")
    tensor = ts.open(path)["w"]
    rows, whole = [row.numpy() for row in tensor], tensor.numpy()
    assert (len(rows), maps()) == (100, 1)
    monkeypatch.setattr("tensorsmith.storage.system._MOST_MAPS", 1)
    copy = tensor.numpy()
    assert (copy.sum(), maps()) == (100_000, 1)
    del whole
    assert maps() == 0


def test_an_export_that_is_alive_at_exit_prints_nothing(tmp_path):
    ts.save({"w": np.ones(100_000)}, path := tmp_path / "a.safetensors")
    code = (
        "import sys, threading, time, tensorsmith as ts\n"
        "array = ts.open(sys.argv[1])['w'].numpy()\n"
        "threading.Thread(target=lambda kept=array: time.sleep(60), daemon=True).start()"
    )
    assert subprocess.run([sys.executable, "-c", code, path], capture_output=True, check=True).stderr == b""
