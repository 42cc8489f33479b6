"""A folder gives its model or a refusal, and one file of several says that it is."""

import shutil
import warnings

import pytest
import torch
import torch.distributed.checkpoint as dcp
from oracles import assert_holds, safetensors_metadata
from sharded_files import write_zero
from training_files import MODEL, megatron, save_dcp, write

import tensorsmith as ts

STATE_FILES = (  # noqa: SIM905
    "random_states_0.pkl rng_state.pth rng_state_3.pth optimizer.bin optimizer_1.bin optimizer_0_rank0.bin optim.pt "
    "rank0-of-8-optimizer.pt scheduler_1.bin lr_scheduler.pt sampler.bin scaler.pt dl_state_dict.bin "
    "custom_checkpoint_0.pkl training_args.bin recipe_state.pt latest_train_state.pt"
).split()


def notes(path):
    return " ".join(ts.inspect(path)["left_out"])


def llama(ranks):
    return {"layers.0.attention.wq.weight": torch.ones(8 // ranks, 8)}


# The state of training


@pytest.mark.parametrize("name", STATE_FILES)
def test_training_state_is_never_the_model(tmp_path, name):
    write(tmp_path, [name], state := {"state": torch.ones(3)})
    with pytest.raises(ts.TensorsmithError, match=f"no model, only the state of training: '{name}'"):
        ts.open(tmp_path)
    assert_holds(tmp_path / name, state)
    write(tmp_path, ["pytorch_model_fsdp.bin"])
    assert_holds(tmp_path, MODEL)
    assert name in notes(tmp_path)


@pytest.mark.parametrize(
    "name",
    ["upscaler.pth", "4x_scaler.safetensors", "checkpoint_with_optimizer.pt", "llama_no_optim.pt", "random_init.pt"],
)
def test_a_model_whose_name_sounds_like_training_state(tmp_path, name):
    write(tmp_path, [name])
    assert_holds(tmp_path, MODEL)
    write(tmp_path, ["ema.pt"])
    with pytest.raises(ts.TensorsmithError, match="several checkpoints"):
        ts.open(tmp_path)


def test_a_pipeline_s_scheduler_is_no_training_state(tmp_path):
    write(tmp_path, ["unet/diffusion_pytorch_model.safetensors"])
    (tmp_path / "scheduler").mkdir()
    (tmp_path / "scheduler/scheduler_config.json").write_text("{}")
    assert ts.inspect(tmp_path)["left_out"] == []
    write(tmp_path, ["all-in-one.safetensors"])
    assert notes(tmp_path) == ""


def test_training_state_under_any_name(tmp_path):
    (weight := torch.nn.Parameter(torch.ones(2))).grad = torch.ones(2)
    optimizers = [torch.optim.Adam([weight], amsgrad=True), torch.optim.RMSprop([weight])]
    for optimizer in optimizers:
        optimizer.step()
    generators = [{name: torch.get_rng_state()} for name in ("torch_rng", "cpu")]
    for content in (*(optimizer.state_dict() for optimizer in optimizers), *generators):
        write(tmp_path, ["last.pt"], content)
        with pytest.raises(ts.TensorsmithError, match="only the state of training"):
            ts.open(tmp_path)


@pytest.mark.parametrize("kind", ["zip", "tar"])
@pytest.mark.parametrize("names", [["optimizer.pt"], ["last.pt"], ["optimizer.pt", "scheduler.pt"]])
def test_an_archive_of_training_state_says_that_it_has_no_model(tmp_path, kind, names):
    write(tmp_path / "run", names, state := {"state.0.exp_avg": torch.ones(3)})
    archive = shutil.make_archive(tmp_path / "run", kind, tmp_path / "run")
    with warnings.catch_warnings(action="ignore"):
        result = ts.convert(archive, tmp_path / "all.safetensors")
    assert "holds no model, only the state of training" in result.warnings[0]
    assert not ts.convert(archive, tmp_path / "one.safetensors", root=names[0]).warnings
    assert_holds(tmp_path / "one.safetensors", state)


def test_accelerates_sharded_state(tmp_path):
    write(folder := tmp_path / "state", ["random_states_0.pkl"], {"seed": torch.get_rng_state()})
    save_dcp(folder / "optimizer_0", {"optimizer": {"exp_avg": torch.ones(2)}})
    save_dcp(folder / "pytorch_model_fsdp_0", {"model": MODEL})
    (folder / "config.json").write_text("{}")
    ts.convert(folder, f"{tmp_path}/out/", root="model")
    assert_holds(tmp_path / "out", MODEL)
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["config.json", "model.safetensors"]
    save_dcp(folder / "pytorch_model_fsdp_1", {"model": MODEL})
    with pytest.raises(
        ts.TensorsmithError, match="several checkpoints: 'pytorch_model_fsdp_0', 'pytorch_model_fsdp_1'"
    ):
        ts.open(folder)


def test_accelerates_deepspeed_state_without_latest(tmp_path):
    expected = write_zero(tmp_path, stage=2)
    (tmp_path / "global_step4").rename(tmp_path / "pytorch_model")
    (tmp_path / "latest").unlink()
    write(tmp_path, ["random_states_0.pkl"])
    assert_holds(tmp_path, expected)


@pytest.mark.parametrize("subfolder", ["actor", "model"])
def test_a_stray_file_is_not_preferred_to_the_models_subfolder(tmp_path, subfolder):
    write(tmp_path, ["other.pt"])
    (tmp_path / subfolder).mkdir()
    assert_holds(tmp_path, MODEL)
    save_dcp(tmp_path / subfolder, MODEL)
    with pytest.raises(ts.TensorsmithError, match=f"several checkpoints: 'other.pt', '{subfolder}'"):
        ts.open(tmp_path)


def test_a_step_of_verl_opens_as_its_actor(tmp_path):
    write(tmp_path, ["data.pt"], {"position": torch.ones(1)})
    save_dcp(tmp_path / "actor", MODEL)
    assert_holds(tmp_path, MODEL)


def test_accelerates_second_model_is_noted(tmp_path):
    write(tmp_path, ["model.safetensors", "model_1.safetensors"])
    assert "model_1.safetensors" in notes(tmp_path)


# One file of several


PARTS = [
    ("model-00001-of-00003.safetensors", MODEL),
    ("pytorch_model_00002-of-00072.bin", MODEL),
    ("llama-1-of-2.safetensors", MODEL),
    ("llama_00001_of_00002.safetensors", MODEL),
    ("pytorch_model_fsdp_rank0.bin", MODEL),
    ("model_rank_1.pt", MODEL),
    ("model_world_size_2_rank_0.pt", MODEL),
    ("rank0-of-8-pytorch_model.bin", MODEL),
    ("model0-mp8.safetensors", MODEL),
    ("model-rank-0-part-0.safetensors", MODEL),
    ("zero_pp_rank_0_mp_rank_00_model_states.pt", MODEL | {"mp_world_size": 1}),
    ("layer_01-model_00-model_states.pt", MODEL),
    ("mp_rank_00_model_states.pt", MODEL | {"mp_world_size": 2}),
    ("mp_rank_00/model_optim_rng.pt", megatron(tensor=2)),
    ("mp_rank_00_000/model_optim_rng.pt", megatron(pipeline=2)),
    ("mp_rank_01/model_weights.ckpt", MODEL),
    ("consolidated.00.pth", llama(2)),
    ("consolidated.01.pth", MODEL),
]


@pytest.mark.parametrize(("name", "content"), PARTS)
def test_a_part_is_noted_when_named_and_refused_as_a_folder(tmp_path, name, content):
    file = write(tmp_path / "in", [name], content)
    result = ts.convert(file, tmp_path / "out.safetensors")
    assert "only part of" in " ".join(result.left_out)
    assert_holds(tmp_path / "out.safetensors", {key: each for key, each in content.items() if torch.is_tensor(each)})
    with pytest.raises(ts.TensorsmithError, match=r"missing|only part of|no DTensors|parallelism"):
        ts.open(file.parent)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("model-00001-of-00001.safetensors", MODEL),
        ("model_world_size_1_rank_0.pt", MODEL),
        ("model0-mp1.safetensors", MODEL),
        ("style_lora_rank16.safetensors", MODEL),
        ("style-rank64.safetensors", {"lora_up.weight": torch.ones(2)}),
        ("fold_1_of_5.pt", MODEL),
        ("frank2.pt", MODEL),
        ("consolidated.00.pth", llama(1)),
        ("mp_rank_00/model_optim_rng.pt", megatron()),
        ("mp_rank_00_model_states.pt", MODEL | {"mp_world_size": 1}),
    ],
)
def test_a_whole_model_with_a_number_in_its_name(tmp_path, name, content):
    file = write(tmp_path, [name], content)
    assert (notes(file), notes(file.parent)) == ("", "")


def test_a_first_part_is_known_by_the_second(tmp_path):
    assert "consolidated.01.pth" in notes(write(tmp_path, ["consolidated.00.pth", "consolidated.01.pth"]))


@pytest.mark.parametrize("name", ["consolidated.0{}.pth", "mp_rank_0{}/model_optim_rng.pt", "rank{}.safetensors"])
def test_ranks_that_we_cannot_join_are_refused_without_advice_to_name_one(tmp_path, name):
    write(tmp_path, [name.format(rank) for rank in range(2)])
    with pytest.raises(ts.TensorsmithError, match="split among ranks") as caught:
        ts.open(tmp_path)
    assert "Name the one" not in str(caught.value)


def test_shards_read_through_their_index_have_no_note_and_no_offsets(tmp_path):
    state = {"a": torch.ones(2), "b": torch.ones(2)}
    writer = dcp.HuggingFaceStorageWriter(str(tmp_path / "m"), {"a": 1, "b": 2})
    with warnings.catch_warnings(action="ignore"):
        dcp.save(state, storage_writer=writer)
    output = tmp_path / "out.safetensors"
    assert ts.convert(tmp_path / "m", output).left_out == ()
    assert_holds(output, state)
    assert safetensors_metadata(output) == {"format": "pt"}
