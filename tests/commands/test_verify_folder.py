"""`verify FOLDER` checks every checkpoint under the folder."""

import json
import os
import pickle
import shutil
import sys
from collections import Counter
from pathlib import Path

import h5py
import pytest
import torch
from sharded_files import write_zero
from training_files import megatron, save_dcp, write
from web_server import serving

import tensorsmith as ts
from tensorsmith.storage.local import LocalFile

WEIGHTS = {"w": torch.ones(200, 500)}
MOMENTS = {"state": {number: {"exp_avg": torch.zeros(50, 50), "v": torch.zeros(2, 2)} for number in range(40)}}
FILES = [
    "model.safetensors",
    "model.fp16.safetensors",
    "pytorch_model.bin",
    "model.bf16-00002-of-00002.safetensors",
    "optimizer.pt",
    "rng_state_1.pth",
    "vae/diffusion_pytorch_model.safetensors",
    "optimizer_0/__0_0.distcp",
    "global_step4/bf16_zero_pp_rank_1_mp_rank_00_optim_states.pt",
    "global_step4/zero_pp_rank_2_mp_rank_00_model_states.pt",
]


@pytest.fixture
def run(tmp_path):
    write_zero(folder := tmp_path / "run", stage=3)
    write(folder, [*FILES[:3], FILES[6]], WEIGHTS)
    weight_map = {name: f"model.bf16-0000{number}-of-00002.safetensors" for number, name in enumerate("ab", 1)}
    for name, file in weight_map.items():
        write(folder, [file], {name: WEIGHTS["w"]})
    (folder / "model.safetensors.index.bf16.json").write_text(json.dumps({"weight_map": weight_map}))
    write(folder, ["optimizer.pt"], MOMENTS)
    write(folder, ["rng_state_1.pth"], {"cpu": torch.get_rng_state()})
    save_dcp(folder / "optimizer_0", MOMENTS)
    (folder / "config.json").write_text("{}")
    return folder


def cut(path):
    os.truncate(path, path.stat().st_size - 30)


def messages(findings):
    return "\n".join(each.message for each in findings)


def test_a_sound_folder(run):
    report = ts.verify(run)
    assert (report.faults, len(report.warnings)) == ((), 1)
    assert report.verdict.endswith("of 9 checkpoints")


@pytest.mark.parametrize("name", FILES)
def test_any_truncated_file_is_named(run, name):
    cut(run / name)
    faults = ts.verify(run).faults
    assert faults
    assert all(part in fault.message for fault in faults for part in Path(name).parts)


@pytest.mark.parametrize("name", ["model.fp16.safetensors", "optimizer.pt", "vae/flax_model.msgpack", "a.onnx"])
@pytest.mark.parametrize("content", ["", "version https://git-lfs.github.com/spec/v1", "<html><body>Log in"])
def test_a_failed_download_is_a_fault(tmp_path, name, content):
    write(tmp_path, ["model.safetensors", name])
    (tmp_path / name).write_text(content)
    assert [fault.message.partition(":")[0] for fault in ts.verify(tmp_path).faults] == [name]


def test_a_missing_shard_of_a_variant(run):
    (run / FILES[3]).unlink()
    assert f"{FILES[3]} is missing" in messages(ts.verify(run).faults)
    (run / "model.safetensors.index.bf16.json").unlink()
    assert "only 1 of these 2 shards" in messages(ts.verify(run).faults)


def test_several_checkpoints_and_no_main_one(cli, tmp_path):
    write(tmp_path / "m", ["a.pt", "b.safetensors"])
    assert cli("verify", "m").out == "OK: no faults in 2 tensors (48 B) of 2 checkpoints\n"
    write(tmp_path / "m", ["c.pt"], {"w": torch.full((2,), torch.nan)})
    outcome = cli("verify", "m", "--json")
    assert outcome.status == 1
    assert outcome.json["faults"] == [
        {"kind": "nan", "tensor": "w", "message": "c.pt: 2 NaN in 2 values, the first at [0]"}
    ]


@pytest.mark.parametrize(("name", "cause"), [("notes.txt", "no checkpoint"), ("flax_model.msgpack", "any format")])
def test_a_folder_of_which_nothing_is_checked_is_an_error(tmp_path, name, cause):
    (tmp_path / name).write_bytes(bytes(range(130, 200)))
    with pytest.raises(ts.TensorsmithError, match=cause):
        ts.verify(tmp_path)


def test_what_we_cannot_read_is_a_warning(tmp_path, monkeypatch):
    write(tmp_path, ["model.safetensors"])
    (tmp_path / "flax_model.msgpack").write_bytes(bytes(range(130, 200)))
    (tmp_path / "openvino_model.bin").write_bytes(bytes(2000))
    (tmp_path / "old.pt").write_bytes(b"Rar!" + bytes(range(200)))
    (tmp_path / "inline.joblib").write_bytes(pickle.dumps([1], 2)[:-1] + b"\2\2.")
    h5py.File(tmp_path / "tf_model.h5", "w").close()
    monkeypatch.setitem(sys.modules, "h5py", None)
    for module in [name for name in sys.modules if name.startswith("tensorsmith.formats.hdf5.")]:
        monkeypatch.delitem(sys.modules, module)  # an earlier test may have imported them, with h5py
    write(tmp_path, ["original/consolidated.00.pth", "original/consolidated.01.pth"])
    write_zero(tmp_path / "parallel", stage=2)
    write(tmp_path, ["parallel/global_step4/mp_rank_01_model_states.pt"])
    report = ts.verify(tmp_path)
    assert report.faults == ()
    unchecked = [each.message.split(": ")[1] for each in report.warnings if each.kind == "unchecked"]
    assert sorted(unchecked) == [
        "flax_model.msgpack", "inline.joblib", "old.pt", "openvino_model.bin", "original", "parallel/global_step4",
        "tf_model.h5",
    ]  # fmt: skip
    cut(tmp_path / "original/consolidated.01.pth")
    assert "consolidated.01.pth" in messages(ts.verify(tmp_path).faults)


def test_a_best_loss_of_infinity_is_no_fault(tmp_path):
    write(tmp_path, ["model.safetensors"])
    write(tmp_path, ["scheduler.pt"], {"best": torch.tensor(torch.inf)})
    assert ts.verify(tmp_path).faults == ()
    write(tmp_path, ["optimizer.pt"], {"exp_avg_sq": torch.full((2,), torch.inf)})
    assert [fault.kind for fault in ts.verify(tmp_path).faults] == ["infinity"]


def test_each_file_is_read_once_whatever_links_lead_to_it(run, monkeypatch):
    (run / "last.safetensors").symlink_to("model.safetensors")
    (run / "again").symlink_to("vae")
    (run / "vae/up").symlink_to("../..")
    (run / "model").symlink_to(".")
    (run / "itself").symlink_to("itself")
    for hidden in (".git/lfs/a.pt", "._model.safetensors", "../outside.pt"):
        cut(write(run, [hidden]))
    read, read_runs = Counter(), LocalFile.read_runs

    def counting(file, offsets, sizes, out):
        read[Path(file.path).resolve()] += len(out)
        read_runs(file, offsets, sizes, out)

    monkeypatch.setattr(LocalFile, "read_runs", counting)
    assert ts.verify(run, threads=1).verdict.startswith("OK")
    for name in (*FILES[:4], FILES[6]):
        assert 1 <= read[(run / name).resolve()] / WEIGHTS["w"].nbytes < 1.5


def test_a_link_to_nothing_is_a_fault(tmp_path):
    write(tmp_path, ["model.safetensors"])
    (tmp_path / "optimizer.pt").symlink_to("gone")
    assert "optimizer.pt" in messages(ts.verify(tmp_path).faults)


def test_progress_has_one_total_and_never_goes_back(run):
    calls = []
    ts.verify(run, progress=lambda done, total: calls.append((done, total)))
    done, totals = zip(*calls, strict=True)
    assert list(done) == sorted(done)
    assert set(totals) == {done[-1]}
    assert done[-1] > 6 * WEIGHTS["w"].nbytes


def test_selection_applies_to_each_checkpoint(tmp_path):
    write(tmp_path, ["model.safetensors", "model.fp16.safetensors"], {"mask": torch.full((2,), -torch.inf)} | WEIGHTS)
    write(tmp_path, ["optimizer.pt"], {"state": {"m": torch.ones(1)}})
    assert len(ts.verify(tmp_path).faults) == 2
    for options, tensors in (({"exclude": "mask"}, 3), ({"include": ["w", "state.*"]}, 3), ({"root": "state"}, 1)):
        report = ts.verify(tmp_path, **options)
        assert (report.ok, report.tensors) == (True, tensors)
    for options in ({"include": ["w", "typo"]}, {"root": "typo"}):
        with pytest.raises(ts.TensorsmithError, match="typo"):
            ts.verify(tmp_path, **options)


def test_a_remote_folder(run, bucket):
    cut(run / "optimizer.pt")
    cut(run / FILES[6])
    for file in filter(Path.is_file, run.rglob("*")):
        bucket.put_object(Key=f"run/{file.relative_to(run)}", Body=file.read_bytes())
    report = ts.verify(f"s3://{bucket.name}/run/")
    assert len(report.faults) == 2
    assert report == ts.verify(run)


def test_a_folder_on_a_web_server(tmp_path):
    ts.save(WEIGHTS | {"b": torch.ones(2)}, tmp_path / "m", max_shard_size=100)
    write(tmp_path, ["m/pytorch_model.bin"])
    with serving(tmp_path) as server:
        assert ts.verify(f"{server.url}/m/").verdict.startswith("OK: no faults in 3 tensors")
        cut(tmp_path / "m/pytorch_model.bin")
        assert messages(ts.verify(f"{server.url}/m/").faults).startswith("pytorch_model.bin: ")


def test_memory_does_not_add_up_over_checkpoints(tmp_path, peak_mebibytes):
    first = write(tmp_path, ["one/0.pt"], {str(number): torch.ones(1) for number in range(3000)})
    (tmp_path / "many").mkdir()
    for number in range(12):
        (tmp_path / f"many/{number}.pt").write_bytes(first.read_bytes())
    assert peak_mebibytes("verify", "many") < peak_mebibytes("verify", "one") + 12


def test_a_whole_megatron_checkpoint_is_sound(tmp_path):
    write(tmp_path, [f"iter_0001000/mp_rank_0{rank}/model_optim_rng.pt" for rank in range(2)], megatron(tensor=2))
    assert (ts.verify(tmp_path).faults, ts.verify(tmp_path).tensors) == ((), 2)
    shutil.rmtree(tmp_path / "iter_0001000/mp_rank_01")
    assert "ranks' files are missing" in messages(ts.verify(tmp_path).faults)


@pytest.mark.parametrize("name", ["model{}-mp3.safetensors", "consolidated.0{}.safetensors"])
def test_a_missing_rank_of_a_set_that_we_cannot_join(tmp_path, name):
    write(tmp_path, [name.format(0), name.format(2)])
    assert "only 2 of 3 ranks" in messages(ts.verify(tmp_path).faults)
    write(tmp_path, [name.format(1)])
    assert ts.verify(tmp_path)


def test_a_download_that_left_out_the_other_format_is_sound(tmp_path):
    write(tmp_path, ["model.safetensors"])
    weight_map = {name: f"pytorch_model-0000{1 + (name > 'a')}-of-00002.bin" for name in "abc"}
    (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": weight_map}))
    report = ts.verify(tmp_path)
    assert (report.faults, "none of the shards" in messages(report.warnings)) == ((), True)
    write(tmp_path, [weight_map["a"]], {"a": torch.ones(1)})
    assert len(ts.verify(tmp_path).faults) == 1
    (tmp_path / "model.safetensors").unlink()
    (tmp_path / weight_map["a"]).unlink()
    assert not ts.verify(tmp_path)


def test_what_else_a_project_s_folder_has_is_no_fault(tmp_path):
    write(tmp_path, ["model.safetensors", "venv/site-packages/paths.pth"])
    write(tmp_path, ["trainer_state.pt"], {"best": torch.tensor(torch.nan)})
    (tmp_path / "venv/site-packages/paths.pth").write_text("import os")
    (tmp_path / "args.pkl").write_bytes(pickle.dumps((1, "a"), 0))
    (tmp_path / "search.index.json").write_text("{}")
    assert ts.verify(tmp_path).faults == ()


def test_several_sources(cli, tmp_path):
    values = torch.ones(3, 700, 900)
    values[2, 5:7, 8], values[1, 699, 3] = torch.nan, torch.inf
    torch.save({"w": values}, tmp_path / "bad.pt")
    ts.save({"a": [1.0], "b": [2.0]}, f"{tmp_path}/sharded/", max_shard_size=8)
    (tmp_path / "config.json").write_text("{}")
    sources = ["bad.pt", "config.json", *sorted(f"sharded/{path.name}" for path in (tmp_path / "sharded").iterdir())]
    report = cli("verify", *sources, "bad.pt", "--json").json
    assert [each["message"] for each in report["faults"]] == [
        "bad.pt: 2 NaN in 1,890,000 values, the first at [2, 5, 8]",
        "bad.pt: 1 infinity in 1,890,000 values, the first at [1, 699, 3]",
    ]
    assert (report["tensors"], [each["kind"] for each in report["warnings"]]) == (3, ["unchecked"])
    assert cli("verify", "bad.pt", "sharded", "--include", "a").status == 0
    assert cli("verify", "sharded", "missing.pt").is_error("missing.pt")
