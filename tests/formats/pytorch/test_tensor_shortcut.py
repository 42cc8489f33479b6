"""The shortcut for ordinary tensors changes neither results, nor errors, nor what the limits count."""

import gc
import io
import pickle
import random
import zipfile

import pytest
import torch
from oracles import assert_same

import tensorsmith as ts
from tensorsmith.base import limits
from tensorsmith.formats.pytorch import containers
from tensorsmith.formats.pytorch.storages import StorageTable
from tensorsmith.formats.pytorch.tensor_shortcut import TensorRecord, tensor_shortcuts
from tensorsmith.formats.pytorch.unpickle import SharedBudget, unpickle
from tensorsmith.storage.base import InMemory

PROTOCOLS = range(2, pickle.HIGHEST_PROTOCOL + 1)
DTYPES = [torch.float32, torch.bfloat16, torch.int64, torch.bool, torch.float8_e4m3fn, torch.uint16]
SHAPES = [(), (0,), (5,), (300,), (2, 3), (70_000, 0), (2, 1, 3), (1, 2, 2, 3), (1,) * 9]


def varied_state(seed, count=150):
    choose, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    flat, state = torch.randn(400, generator=generator), {}

    def plain():
        return (100 * torch.rand(choose.choice(SHAPES), generator=generator)).to(choose.choice(DTYPES))

    kinds = [
        *[plain] * 4,
        lambda: torch.nn.Parameter(torch.randn(3, 2, generator=generator)),
        lambda: torch.randn(3, 2, generator=generator).requires_grad_(),
        lambda: torch.randn(3, 2, generator=generator).T,
        lambda: torch.randn(2, dtype=torch.complex64, generator=generator).conj(),
        lambda: flat[choose.randrange(394) :][:6].reshape(2, 3),
        lambda: choose.choice([*state.values(), flat]),
    ]
    for number in range(count):
        name = choose.choice(["layer", "größe", "r", "long" * 70])
        state[f"{name}_{number}"] = choose.choice(kinds)()
    return state


def pickle_of(content, protocol=2):
    torch.save(content, stream := io.BytesIO(), pickle_protocol=protocol)
    return zipfile.ZipFile(stream).read("archive/data.pkl")


def write_with_pickle(path, content, data):
    """The storages of `content`, under another pickle."""
    torch.save(content, stream := io.BytesIO())
    with zipfile.ZipFile(stream) as saved, zipfile.ZipFile(path, "w") as archive:
        for name in saved.namelist():
            archive.writestr(name, data if name == "archive/data.pkl" else saved.read(name))


def outcome(path):
    try:
        with ts.open(path) as checkpoint:
            tensors = [
                (name, each.dtype, each.layout, each.source.problem or each.source.location(each.layout))
                for name, each in checkpoint.items()
            ]
            return tensors, checkpoint.metadata, checkpoint.origin._replace(nested=None)
    except ts.TensorsmithError as error:
        return type(error), str(error)


@pytest.fixture
def both_ways(monkeypatch):
    def compare(path):
        with monkeypatch.context() as patch:
            patch.setattr(containers, "tensor_shortcuts", lambda table: {})
            expected = outcome(path)
        assert outcome(path) == expected
        return expected

    return compare


def parsed(data, shortcuts_for):
    table, steps = StorageTable("test"), SharedBudget("test")
    root = unpickle(InMemory("test", data), 0, steps, table.resolve, shortcuts=shortcuts_for(table)).root
    return root, (steps.left, steps.header_bytes.left)


@pytest.mark.parametrize("is_zip", [True, False])
@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_varied_tensors_are_what_torch_saved(protocol, is_zip, both_ways, tmp_path):
    state, path = varied_state(protocol), tmp_path / "model.pt"
    content = {"model": state, "again": dict(state), "listed": list(state.values()), "step": 3}
    torch.save(content, path, pickle_protocol=protocol, _use_new_zipfile_serialization=is_zip)
    both_ways(path)
    with ts.open(path) as checkpoint:
        for name, tensor in state.items():
            assert_same(checkpoint[f"again.{name}"], tensor.detach().resolve_conj())


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_it_applies_and_costs_the_same_steps(protocol):
    data = pickle_of(varied_state(protocol, 2500), protocol)  # several windows, frames and batches of items
    root, left = parsed(data, tensor_shortcuts)
    assert left == parsed(data, lambda table: {})[1]
    assert sum(type(each) is TensorRecord for each in root.values()) > len(root) / 2


@pytest.mark.parametrize("protocol", [2, 4])
def test_any_part_of_a_tensor_can_be_fetched_again(protocol, both_ways, tmp_path):
    state, path = {str(number): torch.ones(2, 3) for number in range(40)}, tmp_path / "model.pt"
    data = pickle_of(state, protocol)
    for index in range(305, 340):  # of the last tensors, and past the memo's end
        fetch = b"j" + index.to_bytes(4, "little")
        replace = b"Nr" + index.to_bytes(4, "little") + b"0"
        for ending in (fetch, replace + fetch, fetch + b"K\1K\2s", fetch + b")R", b"}" + fetch + b"Ns"):
            write_with_pickle(path, state, data[:-1] + ending + b"\x86.")
            both_ways(path)


@pytest.mark.parametrize("protocol", [2, 4])
def test_seeded_damage(protocol, both_ways, tmp_path):
    state, path = {str(number): torch.ones(number % 3 + 1, 2) for number in range(45)}, tmp_path / "model.pt"
    data, choose, lengths = pickle_of(state, protocol), random.Random(protocol), set()
    for _ in range(150):
        damaged = bytearray(data)
        at = choose.randrange(len(data) * 3 // 4, len(data))
        damaged[at] = choose.choice([damaged[at] ^ 1, choose.choice(data), choose.randrange(256)])
        write_with_pickle(path, state, bytes(damaged))
        lengths.add(len(both_ways(path)))
    assert len(lengths) == 2  # some opened, and some were refused


@pytest.mark.parametrize(
    ("limit", "values"),
    [(limits.STEPS, range(2900, 3300, 8)), (limits.ENTRIES, range(98, 112)), (limits.NESTING, range(3))],
)
def test_limits_refuse_at_the_same_point(limit, values, both_ways, tmp_path, monkeypatch):
    torch.save({str(number): torch.ones(2) for number in range(100)}, path := tmp_path / "model.pt")
    refusals = set()
    for value in values:
        monkeypatch.setenv(limit.variable, str(value))
        refusals.add(both_ways(path)[0] is limits.LimitError)
    assert refusals == {True, False}


def test_opening_leaves_no_records_for_the_collector(tmp_path):
    torch.save({"model": {str(number): torch.ones(2) for number in range(100)}}, path := tmp_path / "model.pt")
    gc.collect()
    gc.disable()
    try:
        with ts.open(path):
            assert not any(type(each) is TensorRecord for each in gc.get_objects())
    finally:
        gc.enable()
