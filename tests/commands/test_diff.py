"""Planted differences are found, measured and explained."""

import ml_dtypes
import numpy as np
import pytest
import torch
from browsing import By, browser, needs_browser
from oracles import random_array

import tensorsmith as ts

MATRIX = random_array((40, 30))


def only(a, b, **options):
    (entry,) = ts.diff({"w": a}, {"w": b}, **options).tensors
    return entry


@pytest.mark.parametrize("position", [0, 261_999, 262_000, 523_999, 524_000, 1100 * 1000 - 1])
def test_one_element_at_the_edge_of_a_chunk(tmp_path, position):
    array = random_array((1100, 1000))
    torch.save({"w": torch.from_numpy(array)}, tmp_path / "a.pt")
    array.flat[position] = np.nextafter(array.flat[position], np.float32(np.inf))
    ts.save({"w": array}, tmp_path / "b.safetensors")
    (entry,) = ts.diff(tmp_path / "a.pt", tmp_path / "b.safetensors").tensors
    assert (entry.status, entry.mismatches, entry.worst_index, entry.hint) == (
        "different",
        1,
        divmod(position, 1000),
        None,
    )


@pytest.mark.usefixtures("tiny_chunks")
def test_figures_agree_with_float64_numpy_for_any_thread_count():
    a, b = np.asfortranarray(MATRIX), (MATRIX + random_array((40, 30), seed=1) / 50).astype(np.float16)
    entry = only(a, b, rtol=0.01, atol=0.1, threads=1)
    assert entry == only(a, b, rtol=0.01, atol=0.1, threads=5)
    a, b = a.astype(np.float64), b.astype(np.float64)
    error = np.abs(a - b)
    assert entry.mismatches == np.sum(~np.isclose(a, b, rtol=0.01, atol=0.1))
    assert (entry.max_abs, entry.max_rel) == (error.max(), (error / np.abs(b)).max())
    assert entry.worst_index == np.unravel_index(error.argmax(), a.shape)
    assert entry.rmse == pytest.approx(np.sqrt(np.mean(error**2)), rel=1e-12)
    assert entry.cosine == pytest.approx(np.sum(a * b) / np.linalg.norm(a) / np.linalg.norm(b), rel=1e-12)


def test_sums_stay_accurate_over_many_elements():
    a, b = (ts.asarray(np.full(4096, value, np.float32)).broadcast_to((2**15, 4096)) for value in (0.1, 0.3))
    assert only(a, b).rmse == pytest.approx(float(np.float32(0.3)) - float(np.float32(0.1)), rel=1e-11)


def test_nan_and_large_integers():
    assert only([np.nan, 1.0], [np.nan, 1.0]).status == "equal"
    entry = only([5.0, np.nan], [1.0, 1.0], atol=100)
    assert (entry.mismatches, entry.worst_index, entry.note) == (1, (1,), "NaN or infinity on one side")
    assert only([2**60], [2**60 + 1]).max_abs == 1


@pytest.mark.parametrize(
    ("a", "b", "hint"),
    [
        (MATRIX, MATRIX.T, "B is A transposed"),
        (MATRIX[:30], MATRIX[:30].T, "B is A transposed"),
        (MATRIX.reshape(4, 10, 30), MATRIX.reshape(4, 10, 30).transpose(2, 0, 1), "B is A transposed by [2, 0, 1]"),
        (MATRIX, MATRIX.T.astype(np.float16), "B is A transposed, and B is A rounded to float16"),
        (MATRIX, MATRIX.astype(ml_dtypes.bfloat16), "B is A rounded to bfloat16"),
        (MATRIX.astype(ml_dtypes.float8_e4m3fn), MATRIX, "A is B rounded to float8_e4m3fn"),
        (MATRIX, MATRIX.astype(np.float16).astype(np.float32), "B is A rounded to float16"),
        (MATRIX[:37], MATRIX, "B is A with 3 rows added at the end"),
        (MATRIX, MATRIX.reshape(-1), "B is A reshaped"),
    ],
)
@pytest.mark.usefixtures("tiny_chunks")
def test_hints_hold_for_all_of_the_data(a, b, hint):
    assert only(a, b).hint == hint
    spoilt = b.copy()
    spoilt.flat[b.size * 2 // 3] += 20
    assert only(a, spoilt).hint is None


def test_a_renamed_tensor_is_recognised_by_its_values():
    nearly = MATRIX.copy()
    nearly[-1, -1] += 1
    report = ts.diff({"old": MATRIX, "gone": -MATRIX}, {"decoy": nearly, "new": MATRIX})
    assert (report.only_in_a, report.only_in_b) == (("old", "gone"), ("decoy", "new"))
    assert report.hints == ("'old' in A is 'new' in B, renamed",)


def test_a_prefix_hint_gives_the_rename_that_mends_it(cli, tmp_path):
    state = {f"layers.{n}.weight": torch.randn(3) for n in range(3)}
    torch.save(
        {"model": {f"module.{name}": tensor for name, tensor in state.items()}, "step": torch.ones(1)},
        tmp_path / "a.pt",
    )
    ts.save(state, tmp_path / "b.safetensors", metadata={"note": "x"})
    outcome = cli("diff", "a.pt", "b.safetensors", "--root-a", "model")
    assert (outcome.status, outcome.out.splitlines()[0]) == (1, "DIFFERENT: 3 only in A, 3 only in B")
    assert r"--rename-a '^module\.=' pairs 3 tensors, 3 with matching values" in outcome.out
    outcome = cli("diff", "a.pt", "b.safetensors", "--root-a", "model", "--rename-a", r"^module\.=", "--json")
    assert (outcome.status, outcome.json["equal"], outcome.json["metadata"]) == (
        0,
        True,
        {"note": {"a": None, "b": "x"}},
    )


def test_the_command_line(cli, tmp_path):
    ts.save({"near": MATRIX, "nan": [np.nan], "same": [1]}, tmp_path / "a.safetensors")
    ts.save({"near": MATRIX.astype(np.float16), "nan": [0.0], "same": [1]}, tmp_path / "b.safetensors")
    files = ("diff", "a.safetensors", "b.safetensors")
    assert [line.split()[:1] for line in cli(*files).out.splitlines()] == [
        ["DIFFERENT:"],
        [],
        ["name"],
        ["nan"],
        ["near"],
    ]
    assert [(t["status"], t["max_abs"]) for t in cli(*files, "--json").json["tensors"][1:]] == [
        ("different", None),
        ("equal", 0),
    ]
    assert cli(*files, "--exclude", "nan", "--rtol", "1e-3").status == 0
    assert cli(*files, "--rtol", "-1").is_error("rtol=-1")
    assert cli(*files, "--html", "a.safetensors").is_error("--force")


MARKUP = '<img src=x onerror="document.title=1">'


def test_notebook_tables_keep_names_as_text(tmp_path):
    ts.save({MARKUP: [np.nan]}, path := tmp_path / "a.safetensors")
    for shown in (ts.open(path), ts.diff(path, {}), ts.verify(path)):
        assert "<table>" in shown._repr_html_()
        assert "&lt;img" in shown._repr_html_()
        assert "<img" not in shown._repr_html_()


@needs_browser
def test_the_page_in_a_browser(tmp_path):
    a = {"h.0.w": [1.0], "h.1.w": [1.0], "h.2.w": [100.0], MARKUP: [1.0]}
    ts.diff(a, {**a, "h.1.w": [3.0], "h.2.w": [110.0]}, html=tmp_path / "page.html")
    with browser(tmp_path / "page.html") as page:

        def names():
            return [cell.text for cell in page.find_elements(By.CSS_SELECTOR, "#tensors td:first-child") if cell.text]

        assert names() == ["h.1.w", "h.2.w", "h.0.w", MARKUP]
        assert page.title.startswith("DIFFERENT")
        assert not page.find_elements(By.TAG_NAME, "img")
        page.find_element(By.XPATH, "//button[.='max abs']").click()
        page.find_element(By.ID, "differing").click()
        assert names() == ["h.2.w", "h.1.w"]
        page.find_element(By.CSS_SELECTOR, "[data-name='h.1.w']").click()
        assert names() == ["h.1.w"]
        assert page.get_log("browser") == []


def test_hints_are_not_invented():
    assert only(MATRIX * 1e-5, MATRIX * 0).hint is None
    assert ts.diff({"a": np.zeros(8)}, {"b": np.zeros(8)}).hints == ()
    assert ts.diff({"w": MATRIX}, {"head.w": MATRIX + 1, "real": MATRIX}).hints == ("'w' in A is 'real' in B, renamed",)
    assert "prefix" not in ts.diff({"m.a": [1], "m.b": [2]}, {"m.a": [1], "b": [2]}).hints[0]


def test_many_renamed_tensors_are_all_found():
    norms = [1 + np.abs(random_array(16, seed=seed)) for seed in range(200)]
    a, b = ({f"{side}{n}": norm for n, norm in enumerate(order)} for side, order in (("a", norms), ("b", norms[::-1])))
    assert len(ts.diff(a, b).hints) == 200


def test_comparing_nothing_is_an_error():
    with pytest.raises(ts.TensorsmithError, match="no tensor to compare"):
        ts.diff({"a": [1]}, {"a": [2]}, exclude="*")


@pytest.mark.parametrize("other", [1, 2])
def test_asking_for_a_report_s_truth_warns_where_it_is_asked(other):
    report = ts.diff({"w": [1]}, {"w": [other]})
    with pytest.warns(UserWarning, match=r"\.equal") as caught:
        assert report
    assert caught[0].filename == __file__


def test_two_models_of_plain_lists_are_not_called_equal(tmp_path):
    for name, value in (("a.pt", 1.0), ("b.pt", 2.0)):
        torch.save({"w": [[value] * 3] * 3}, tmp_path / name)
    with pytest.raises(ts.TensorsmithError, match="no tensor to compare"):
        ts.diff(tmp_path / "a.pt", tmp_path / "b.pt")
