"""DeepSpeed ZeRO folders come out as the master weights, or are refused with the cause."""

import pytest
import safetensors.torch
import torch
from oracles import assert_holds
from sharded_files import refuses, write_zero

import tensorsmith as ts


@pytest.mark.parametrize("world", [1, 3, 11])
@pytest.mark.parametrize("stage", [1, 2, 3])
def test_zero(tmp_path, stage, world):
    expected = write_zero(tmp_path, stage, world)
    assert_holds(tmp_path, expected)
    assert_holds(tmp_path / "global_step4", expected)
    assert ts.inspect(tmp_path)["ties"] == [["b", "tied"]]


@pytest.mark.parametrize("stage", [2, 3])
def test_zero_without_a_rank_still_gives_what_does_not_need_it(tmp_path, stage):
    expected = write_zero(tmp_path / "run", stage)
    (tmp_path / "run/global_step4/bf16_zero_pp_rank_1_mp_rank_00_optim_states.pt").unlink()
    refuses(tmp_path / "run", "rank 1 is missing")
    assert_holds(
        tmp_path / "run", {name: expected[name] for name in ("scalar", "frozen")}, include=["scalar", "frozen"]
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_latest_as_windows_saves_it(tmp_path, encoding):
    expected = write_zero(tmp_path, 2)
    (tmp_path / "latest").write_bytes("global_step4\r\n".encode(encoding))
    assert_holds(tmp_path, expected)


@pytest.mark.parametrize(
    ("file", "content", "pattern"),
    [
        ("latest", "../elsewhere", "not a file inside"),
        ("latest", "global_step9", "global_step9.*missing"),
        ("global_step4/mp_rank_01_model_states.pt", "", "tensor parallelism"),
        ("global_step4/layer_01-model_00-model_states.pt", "", "pipeline parallelism"),
        ("global_step4/layer_0_expert_1_mp_rank_00_model_states.pt", "", "expert parallelism"),
    ],
)
def test_zero_refusals(tmp_path, file, content, pattern):
    write_zero(tmp_path / "run", 2)
    (tmp_path / "run" / file).write_text(content)
    refuses(tmp_path / "run", pattern)


def test_a_trainer_folder_opens_as_its_model(tmp_path):
    write_zero(tmp_path, 3)
    safetensors.torch.save_file({"w": torch.ones(2)}, tmp_path / "model.safetensors")
    assert_holds(tmp_path, {"w": torch.ones(2)})


@pytest.mark.parametrize("wrapper", ["_checkpoint_wrapped_module.", "unknown."])
def test_zero_parameters_whose_names_have_a_wrapper(tmp_path, wrapper):
    expected = write_zero(tmp_path, stage=2)
    model = torch.load(path := tmp_path / "global_step4/mp_rank_00_model_states.pt")
    model["param_shapes"][1] = {wrapper + name: shape for name, shape in model["param_shapes"][1].items()}
    torch.save(model, path)
    if wrapper == "unknown.":
        assert "'unknown.c': under those, the weights may have only 16 bits" in ts.inspect(tmp_path)["left_out"][0]
    else:
        assert_holds(tmp_path, expected)
