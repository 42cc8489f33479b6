"""`track`, against NumPy's figures and on runs that torch has really trained."""

import json
import shutil
import sys

import ml_dtypes
import numpy as np
import pytest
import torch
from browsing import By, browser, needs_browser
from oracles import random_array

import tensorsmith as ts

NAMES = ["embed.weight", *(f"layers.{n}.{kind}.weight" for n in range(3) for kind in ("attn", "mlp"))]
BF16 = ml_dtypes.bfloat16


def drifting(count, shape=(24, 50)):
    """The states of a healthy run."""
    rng = np.random.default_rng(0)
    state = {name: rng.normal(0, 0.02, shape).astype("f4") for name in NAMES}
    for _ in range(count):
        state = {name: array + rng.normal(0, 2e-4, shape).astype("f4") for name, array in state.items()}
        yield dict(state)


def write(folder, states, pattern="checkpoint-{}/model.safetensors", steps=None):
    for step, state in zip(steps or range(500, 10**6, 500), states, strict=False):
        (path := folder / pattern.format(step)).parent.mkdir(parents=True, exist_ok=True)
        ts.save(state, path)
    return folder


def found(run):
    return [(each.kind, each.checkpoint, each.tensor, each.index) for each in run.findings]


# The figures


@pytest.mark.parametrize("dtypes", [("f4", "f4"), (BF16, BF16), (BF16, "f4"), ("f8", "f2"), ("f4", "f8"), ("c8", "c8")])
@pytest.mark.parametrize("size", [1, 700, 9000])
def test_the_figures_are_numpy_s(tmp_path, dtypes, size, instruction_set):
    rng = np.random.default_rng(size)
    old, new = (rng.normal(size=size).astype(dtype) for dtype in dtypes)
    for array, values in ((old, [np.nan, np.inf]), (new, [np.nan, np.nan, -np.inf])):
        array[rng.permutation(size)[: min(size - 1, len(values))]] = values[: size - 1]
    run = ts.track(write(tmp_path, [{"w": old}, {"w": new}], "step{}.pt"))
    with np.errstate(invalid="ignore"):
        wide = [array.astype("c16") for array in (old, new)]
        sizes, change = [abs(x[np.isfinite(x)]) for x in wide], wide[1] - wide[0]
    curve = run.curve("w")
    assert curve["norm"] == pytest.approx([np.linalg.norm(x) for x in sizes], rel=1e-6)
    assert curve["max_abs"] == pytest.approx([x.max() for x in sizes], rel=1e-6)
    assert curve["update"] == [None, pytest.approx(np.linalg.norm(change[np.isfinite(change)]), rel=1e-6)]
    assert (curve["nan"], curve["inf"]) == tuple([int(test(x).sum()) for x in wide] for test in (np.isnan, np.isinf))


@pytest.mark.parametrize("scale", [1e-30, 1e-10, 1, 1e30])
def test_squares_that_a_float_could_not_hold(tmp_path, scale, instruction_set):
    old, new = (random_array(5000, seed=seed) * np.float32(scale) for seed in range(2))
    curve = ts.track(write(tmp_path, [{"w": old}, {"w": new}])).curve("w")
    expected = [np.linalg.norm(new.astype("f8")), np.linalg.norm(new.astype("f8") - old)]
    assert [curve["norm"][1], curve["update"][1]] == pytest.approx(expected, rel=1e-6, abs=0)


def test_the_same_report_on_any_threads_and_kernels(tmp_path, instruction_set):
    states = list(drifting(3, (300, 2000)))
    states[2]["embed.weight"][299, 7] = np.nan
    write(tmp_path, states)
    report = ts.track(tmp_path, threads=3).to_dict()
    ts._native.use_instruction_set("baseline")
    assert ts.track(tmp_path, threads=1).to_dict() == report
    assert report["findings"][0]["index"] == [299, 7]


# Findings


def test_a_healthy_run_has_none(cli, tmp_path):
    write(tmp_path / "run", drifting(4))
    outcome = cli("track", "run")
    assert outcome.status == 0
    assert outcome.out == "OK: no findings in 7 tensors over 4 checkpoints, from checkpoint-500 to checkpoint-2000\n"


def train(folder, seed, saved_at, spoil=lambda step, optimizer: None):
    torch.manual_seed(seed)
    layers = torch.nn.Linear(8, 32), torch.nn.BatchNorm1d(32), torch.nn.ReLU(), torch.nn.Linear(32, 1)
    model, teacher = torch.nn.Sequential(*layers), torch.randn(8, 1)
    model.register_buffer("causal_mask", torch.full((4, 4), -torch.inf).triu(1))
    torch.nn.init.zeros_(model[3].weight)
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, total_steps=max(saved_at) + 1)
    for step in range(max(saved_at) + 1):
        if step in saved_at:
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "rng": torch.get_rng_state()}
            torch.save(state | {"best_loss": torch.tensor(torch.inf)}, folder / f"iter_{step}.pt")
        x = 10 * torch.randn(16, 8)
        optimizer.zero_grad()
        (model(x) - x @ teacher).square().mean().backward()
        spoil(step, optimizer)
        optimizer.step()
        schedule.step()


@pytest.mark.parametrize("saved_at", [range(0, 121, 20), [0, 1, 2, 4, 8, 16, 32, 64, 128], [0, 99, 100, 200], [0, 100]])
@pytest.mark.parametrize("seed", [0, 1])
def test_real_training_with_warm_up_and_decay_has_none(tmp_path, seed, saved_at):
    train(tmp_path, seed, saved_at)
    assert ts.track(tmp_path).findings == ()


def test_a_step_with_too_high_a_rate_is_a_jump(tmp_path):
    def spoil(step, optimizer):
        optimizer.param_groups[0]["lr"] *= 3000 if step == 70 else 1

    train(tmp_path, 0, range(0, 121, 20), spoil)
    jumps = ts.track(tmp_path).findings
    assert {(each.kind, each.step) for each in jumps} == {("jump", 80)}
    assert "model.3.weight" in {each.tensor for each in jumps}


@pytest.mark.usefixtures("tiny_chunks")
def test_each_event_is_told_once_where_it_starts(tmp_path):
    states = list(drifting(6))
    for state in states:
        state["embed.weight"] = states[0]["embed.weight"]
    for state in states[2:]:
        state["layers.0.mlp.weight"][20, 3] += 5
    states[3]["layers.1.attn.weight"][[7, 9], 40] = np.inf
    for state in states[4:]:
        state["layers.1.attn.weight"][5:] = np.nan
    assert found(ts.track(write(tmp_path, states))) == [
        ("jump", "checkpoint-1500", "layers.0.mlp.weight", (20, 3)),
        ("infinity", "checkpoint-2000", "layers.1.attn.weight", (7, 40)),
        ("nan", "checkpoint-2500", "layers.1.attn.weight", (5, 0)),
        ("unchanged", "checkpoint-3000", "embed.weight", None),
    ]


@pytest.mark.parametrize("factor", [1000, 0])
def test_a_jump_in_the_first_update(tmp_path, factor):
    first, second = drifting(2)
    second["embed.weight"] *= factor
    assert [each.tensor for each in ts.track(write(tmp_path, [first, second])).findings] == ["embed.weight"]


def test_a_checkpoint_that_repeats_the_one_before(tmp_path):
    a, b, c = drifting(3)
    assert found(ts.track(write(tmp_path, [a, b, b, c]))) == [("unchanged", "checkpoint-1500", None, None)]


def test_a_matrix_that_stops_and_one_that_was_never_finite(tmp_path):
    states = list(drifting(5))
    for number, state in enumerate(states):
        state["embed.weight"] = states[min(number, 1)]["embed.weight"]
        state["overflowed"] = np.full(4, np.inf)
    assert found(ts.track(write(tmp_path, states))) == [
        ("infinity", "checkpoint-500", "overflowed", (0,)),
        ("unchanged", "checkpoint-1500", "embed.weight", None),
    ]


def test_a_restart_of_the_learning_rate_is_no_jump(tmp_path):
    rates = [0, 1, 0.5, 0.02, 0.01, 0.001, 1, 0.5]
    weights = np.cumsum([rate * random_array(500, seed=seed) for seed, rate in enumerate(rates)], axis=0)
    assert ts.track(write(tmp_path, ({"w": 100 + each} for each in weights))).ok


def test_nothing_beside_the_series_goes_unmentioned(tmp_path):
    write(tmp_path, drifting(2))
    write(tmp_path / "resumed", drifting(1))
    ts.save({"w": [1.0]}, tmp_path / "checkpoint-500/model_1.safetensors")
    (tmp_path / "checkpoint-1500").symlink_to("gone")
    (tmp_path / "checkpoint-2000.tmp").write_text("half")
    run = ts.track(tmp_path, exclude="*.mpl.*")
    assert found(run) == [("damaged", "checkpoint-1500", None, None)]
    for name in ("resumed", "checkpoint-2000.tmp", "model_1.safetensors", "*.mpl.*"):
        assert repr(name) in " ".join(run.left_out)


def test_a_run_in_an_archive(tmp_path):
    write(tmp_path / "run", drifting(3))
    archive = shutil.make_archive(tmp_path / "run", "gztar", tmp_path, "run")
    assert ts.track(archive).to_dict()["tensors"] == ts.track(tmp_path / "run").to_dict()["tensors"]


def test_tensors_that_go_or_change_shape(tmp_path):
    a, b, c = drifting(3)
    del b["layers.0.mlp.weight"]
    c["embed.weight"] = c["embed.weight"][:5]
    run = ts.track(write(tmp_path, [a, b, c]))
    assert [each[:3] for each in found(run)] == [
        ("missing", "checkpoint-1000", "layers.0.mlp.weight"),
        ("shape", "checkpoint-1500", "embed.weight"),
    ]
    assert run.curve("layers.0.mlp.weight")["update"] == [None, None, None]


def test_an_empty_tensor_is_not_expected_to_change(tmp_path):
    assert found(ts.track(write(tmp_path, (state | {"empty": np.zeros((0, 4), "f4")} for state in drifting(4))))) == []


def test_tensors_that_become_tied_keep_their_own_updates(tmp_path):
    for step, (embed, head) in enumerate(
        [(torch.zeros(4), torch.ones(4)), [torch.ones(4)] * 2, [torch.ones(4) * 3] * 2]
    ):
        torch.save({"embed": embed, "head": head}, tmp_path / f"step{step}.pt")
    run = ts.track(tmp_path)
    assert (run.curve("embed")["update"], run.curve("head")["update"]) == ([None, 2, 4], [None, 0, 4])


def test_a_tied_head_may_be_left_out_by_one_format(tmp_path):
    a, b = ({name: torch.from_numpy(array) for name, array in state.items()} for state in drifting(2))
    torch.save(a | {"head.weight": a["embed.weight"]}, tmp_path / "step1.pt")
    ts.save(b, tmp_path / "step2.safetensors")
    assert ts.track([tmp_path / "step2.safetensors", tmp_path / "step1.pt"]).ok


def flip_a_value(path):
    data = bytearray(path.read_bytes())
    data[data.index(ts.open(path)["embed.weight"].tobytes())] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    "damage",
    [
        flip_a_value,
        lambda path: path.write_bytes(path.read_bytes()[:9000]),
        lambda path: path.write_bytes(b""),
        lambda path: path.unlink(),
    ],
)
def test_a_damaged_checkpoint_is_passed_over(tmp_path, damage):
    states = list(drifting(4))
    write(tmp_path, states, "checkpoint-{}/model.pt")
    damage(tmp_path / "checkpoint-1000/model.pt")
    run = ts.track(tmp_path)
    assert found(run) == [("damaged", "checkpoint-1000", None, None)]
    across = np.linalg.norm(states[2]["embed.weight"] - states[0]["embed.weight"])
    assert run.curve("embed.weight")["update"][:3] == [None, None, pytest.approx(across)]


# Finding and ordering


@pytest.mark.parametrize(
    "pattern",
    [
        "checkpoint-{}/model.safetensors",
        "global_step_{}/actor/model.safetensors",
        "lightning_logs/version_0/checkpoints/epoch=0-step={}.ckpt",
        "checkpoints/iter_{:07}/model.pt",
        "llama-3.1-8b_{}.h5",
        "model.{}.npz",
        "ep0-ba{}.pt",
        "{}/model.gguf",
    ],
)
def test_the_order_is_that_of_the_steps(tmp_path, pattern):
    write(tmp_path, drifting(3), pattern, [90, 100, 1100])
    for other in ("logs/events.1700000000", "wandb/run-1/log.txt", "optimizer_90.pt", "optimizer_100.pt"):
        (tmp_path / other).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / other).write_text("other")
    run = ts.track(tmp_path)
    assert (run.steps, run.ok) == ((90, 100, 1100), True)


@pytest.mark.parametrize(
    "names",
    [
        ["epoch=2-loss=0.90.pt", "epoch=10-loss=0.31.pt", "epoch=11-loss=nan.pt"],
        ["step-900.pt", "step-2k.pt", "step-10K.pt"],
        ["epoch1-step50.pt", "epoch2-step10.pt", "epoch2-step50.pt"],
        ["step_500.pt", "step_1k.pt", "step_1.5k.pt"],
        ["500steps.pt", "1000steps.pt", "10000steps.pt"],
        ["tokens_500M.pt", "tokens_2B.pt", "tokens_10B.pt"],
        ["checkpoint_1_500.pt", "checkpoint_1_1000.pt", "checkpoint_2_1500.pt"],
        ["ck_20241230_231005.pt", "ck_20241231_085001.pt", "ck_20250101_023044.pt"],
        ["stage1_step100.pt", "stage1_step200.pt", "stage2_step50.pt"],
        ["epoch_0.5.pt", "epoch_1.5.pt", "epoch_10.0.pt"],
        ["model_1_acc90.pt", "model_2_acc80.pt", "model_10_acc85.pt"],
        ["step=9-loss=1.2e-01.pt", "step=10-loss=1.2e+05-v1.pt", "step=11-loss=nan-last.pt"],
        ["m_9_seed3.pt", "m_10_seed3.pt", "m_11_seed3.pt"],
    ],
)
def test_names_as_trainers_give_them(tmp_path, names):
    write(tmp_path, drifting(3), "{}", names)
    assert list(ts.track(tmp_path).checkpoints) == names
    assert list(ts.track([tmp_path / name for name in names[::-1]]).checkpoints) == names


def test_a_step_that_only_the_content_states(tmp_path):
    for name, step, state in zip(("epoch=0", "best", "epoch=1", "last"), (10, 15, 20, 25), drifting(4), strict=True):
        ts.save({"state_dict": state, "global_step": step}, tmp_path / f"{name}.ckpt", keep_nesting=True)
    ts.save({"w": [1.0]}, tmp_path / "teacher.ckpt")
    run = ts.track(tmp_path, root="state_dict")
    assert (run.checkpoints, run.steps) == (
        ("epoch=0.ckpt", "best.ckpt", "epoch=1.ckpt", "last.ckpt"),
        (10, 15, 20, 25),
    )
    assert "'teacher.ckpt'" in run.left_out[0]


def test_a_base_before_a_run_and_all_that_a_glob_gives(cli, tmp_path):
    base, *states, final = drifting(5)
    ts.save(base, tmp_path / "base.safetensors")
    write(tmp_path / "run", states)
    ts.save(final, tmp_path / "run/model.safetensors")
    (tmp_path / "run/README.md").write_text("a model")
    (tmp_path / "run/runs").mkdir()
    torch.save({"lr": 1}, tmp_path / "run/training_args.bin")
    report = cli("track", "base.safetensors", *sorted((tmp_path / "run").iterdir()), "--json").json
    assert ([each["step"] for each in report["checkpoints"]], report["ok"]) == ([None, 500, 1000, 1500, None], True)
    report = cli("track", "base.safetensors", "run", "--json").json
    assert [each["name"] for each in report["checkpoints"]][:2] == ["base.safetensors", "run/checkpoint-500"]
    assert "'model.safetensors'" in report["left_out"][0]


def test_what_is_no_one_run_is_refused(cli, tmp_path):
    write(tmp_path / "two", drifting(2), "model_{}.pt")
    write(tmp_path / "two", drifting(2), "ema_{}.pt")
    assert cli("track", "two").is_error("several series", "two/ema_*.pt")
    for name in "ab":
        write(tmp_path / "sweep" / name, drifting(2))
    assert cli("track", "sweep").is_error("several runs", "sweep/b")
    assert cli("track", "sweep/a/checkpoint-500").is_error("only checkpoint", "verify")
    assert cli("track", "sweep/a", "missing.pt").is_error("missing.pt")
    assert cli("track", "sweep/a", "--include", "nothing").is_error("nothing")
    write(tmp_path / "hashes", drifting(2), "{}.pt", ["fade", "beef"])
    assert cli("track", "hashes").is_error("hashes/*")
    (tmp_path / "empty").mkdir()
    assert cli("track", "empty").is_error("no checkpoint")
    write(tmp_path / "ints", [{"ids": [1]}, {"ids": [2]}])
    assert cli("track", "ints").is_error("no floating-point tensor", "'ids'")


# Output and cost


def test_the_terminal_gets_a_few_lines_of_each_kind(cli, tmp_path):
    first, second = drifting(2)
    write(tmp_path / "run", [first, {name: array * np.nan for name, array in second.items()}])
    outcome = cli("track", "run")
    lines = outcome.out.splitlines()
    assert (outcome.status, len(lines)) == (1, 9)
    assert lines[3].split()[:5] == ["checkpoint-1000", "nan", "embed.weight", "[0,", "0]"]
    assert "and 2 more tensors" in lines[-1]
    assert len(cli("track", "run", "--all").out.splitlines()) == 10
    as_json = json.loads(json.dumps(ts.track(tmp_path / "run").to_dict()))
    assert cli("track", tmp_path / "run", "--json").json == as_json


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux counts a process's reads")
def test_each_checkpoint_is_read_twice_at_most(tmp_path):
    def bytes_read():
        with open("/proc/self/io") as file:
            return int(file.readline().split()[1])

    write(tmp_path, ({"w": random_array((1000, 1000), seed=seed)} for seed in range(4)), "step{}.pt")
    ts.track(tmp_path)  # for its imports
    before = bytes_read()
    ts.track(tmp_path)
    assert bytes_read() - before < 7.1 * 4_000_000  # the last is read once


def test_memory_is_bounded(tmp_path, peak_mebibytes):
    for step in range(3):
        ts.generate(tmp_path / f"step{step}.safetensors", tensors={"w": (6000, 8192)}, fill=f"ramp:start={step * 99}")
    assert peak_mebibytes("track", tmp_path, "--html", "run.html") < 150


@needs_browser
def test_the_page_in_a_browser(tmp_path):
    markup = '</script><img src=x onerror="document.title=1">'
    states = [state | {markup: state["embed.weight"]} for state in drifting(5)]
    states[2]["layers.2.attn.weight"] = states[2]["layers.2.attn.weight"] * 30
    states[4]["layers.1.mlp.weight"][0, 0] = np.nan
    write(tmp_path / "run", states)
    shutil.rmtree(tmp_path / "run/checkpoint-2000")
    (tmp_path / "run/checkpoint-2000").mkdir()
    ts.track(tmp_path / "run", html=tmp_path / "run.html")
    with browser(tmp_path / "run.html") as page:

        def each(selector):
            return page.find_elements(By.CSS_SELECTOR, selector)

        def chosen():
            return page.find_element(By.ID, "tensor").get_attribute("value")

        assert page.title.startswith("SUSPECT")
        assert not each("img")
        assert [cell.text for cell in each("#map tr:first-child th")] == ["", "500", "1000", "1500", "2000", "2500"]
        assert [cell.text for cell in each("#map th:first-child")][-3:] == ["layers.0", "layers.1", "layers.2"]
        assert chosen() == "layers.2.attn.weight"
        heights = [float(point.get_attribute("cy")) for point in each("#norm circle")]
        assert (len(heights), heights.index(min(heights))) == (4, 2)
        each("#map .broken")[0].click()
        assert (chosen(), len(each("#norm .fault"))) == ("layers.1.mlp.weight", 1)
        each("#findings button")[0].click()
        assert chosen() == "layers.2.attn.weight"
        page.find_element(By.ID, "filter").send_keys("attn")
        assert (len(each("#map tr")), each("#map .broken")) == (4, [])
        page.find_element(By.ID, "tensor").clear()
        page.find_element(By.ID, "tensor").send_keys("embed.weight")
        assert (len(each("#update circle")), each(".fault")) == (3, [])
        assert page.get_log("browser") == []
