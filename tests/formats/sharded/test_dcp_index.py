"""The index of a distributed checkpoint of many ranks, and the shortcuts that read it."""

import pickle
import random

import pytest
import torch
import torch.distributed.checkpoint as dcp
from oracles import assert_holds, assert_same
from sharded_files import refuses, write_dcp

import tensorsmith as ts
from tensorsmith.base import limits
from tensorsmith.formats.sharded import dcp_index

WORLD = 16


@pytest.fixture(scope="module")
def state():
    generator = torch.Generator().manual_seed(0)
    shapes = [(16,), (32, 3), (16, 300), (16, 1, 2), (16, 2, 1, 2), (16, 0)]
    return {f"layers.{n}.weight": torch.randn(shapes[n % len(shapes)], generator=generator) for n in range(12)}


@pytest.fixture
def folder(state, tmp_path):
    return write_dcp(tmp_path / "dcp", state, WORLD)


def outcome(folder):
    try:
        with ts.open(folder) as checkpoint:
            return [(name, each.dtype, each.shape, each.tobytes()) for name, each in checkpoint.items()]
    except ts.TensorsmithError as error:
        return str(error)


@pytest.fixture
def both_ways(monkeypatch):
    def compare(folder):
        with monkeypatch.context() as patch:
            patch.setattr(dcp_index, "index_shortcuts", dict)
            expected = outcome(folder)
        assert outcome(folder) == expected
        return expected

    return compare


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_torch_loads_the_imitation(state, folder):
    loaded = {name: torch.zeros_like(tensor) for name, tensor in state.items()}
    dcp.load(loaded, checkpoint_id=folder, no_dist=True)
    assert all(torch.equal(loaded[name], tensor) for name, tensor in state.items())


@pytest.mark.parametrize("protocol", range(2, pickle.HIGHEST_PROTOCOL + 1))
def test_any_protocol(state, folder, protocol):
    index = pickle.loads((folder / ".metadata").read_bytes())
    (folder / ".metadata").write_bytes(pickle.dumps(index, protocol))
    assert_holds(folder, state)


def test_a_piece_costs_few_enough_steps_for_a_thousand_tensors_on_256_ranks(state, tmp_path, monkeypatch):
    many = {str(number): state["layers.0.weight"] for number in range(64)}
    folder = write_dcp(tmp_path / "dcp", many, WORLD)
    monkeypatch.setenv(limits.STEPS.variable, str(limits.STEPS.default * len(many) * WORLD // (1000 * 256)))
    with ts.open(folder) as checkpoint:
        assert_same(checkpoint["63"], many["63"])
    monkeypatch.setattr(dcp_index, "index_shortcuts", dict)
    refuses(folder, limits.STEPS.variable)


def test_objects_that_are_referred_to_again(state, folder):
    index = pickle.loads((folder / ".metadata").read_bytes())
    index.state_dict_metadata["layers.7.weight"].chunks = index.state_dict_metadata["layers.1.weight"].chunks[:]
    index.planner_data = list(index.storage_data.items())
    (folder / ".metadata").write_bytes(pickle.dumps(index))
    assert_holds(folder, state)


def test_a_place_far_into_a_file(folder, both_ways):
    index = pickle.loads((folder / ".metadata").read_bytes())
    place = list(index.storage_data.values())[-3]
    place.offset = 2**40
    (folder / ".metadata").write_bytes(pickle.dumps(index))
    assert f"should end at byte {2**40 + place.length:,}" in both_ways(folder)


def test_seeded_damage(state, tmp_path, both_ways):
    folder = write_dcp(tmp_path / "dcp", dict(list(state.items())[:3]), WORLD)
    data, choose, kinds = (folder / ".metadata").read_bytes(), random.Random(0), set()
    for _ in range(100):
        damaged = bytearray(data)
        at = choose.randrange(len(data) // 4, len(data))
        damaged[at] = choose.choice([damaged[at] ^ 1, choose.choice(data), choose.randrange(256)])
        (folder / ".metadata").write_bytes(damaged)
        kinds.add(type(both_ways(folder)))
    assert kinds == {list, str}
