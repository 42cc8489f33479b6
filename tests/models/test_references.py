"""Sources as people type them: `owner/name`, and a browser's address. The Hub is a stand-in on loopback."""

import pytest
import torch
from huggingface_hub import constants
from oracles import assert_holds
from web_server import serving_as_hub

import tensorsmith as ts
from tensorsmith.storage.places import as_place

STATE = {"up.weight": torch.arange(6.0).reshape(2, 3)}


@pytest.fixture
def hub(tmp_path, monkeypatch, waits):
    ts.save(STATE, tmp_path / "www/model.safetensors")
    (tmp_path / "www/config.json").write_text("{}")
    monkeypatch.chdir(tmp_path)
    with serving_as_hub(tmp_path / "www") as hub:
        settings = {"ENDPOINT": hub.url, "HF_HUB_CACHE": str(tmp_path / "cache"), "HF_HUB_OFFLINE": False}
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        yield hub


@pytest.mark.parametrize(("name", "revision"), [("owner/model", ""), ("owner/model@v1", "/revision/v1")])
def test_a_name_that_is_no_path_is_read_from_the_hub_which_is_said(hub, name, revision):
    with pytest.warns(UserWarning, match=f"from the Hub, as hf://{name}") as said:
        ts.convert(name, "out/")
    assert len(said) == 1
    assert_holds("out", STATE)
    assert hub.requests[0] == f"/api/models/owner/model{revision}"


def test_any_source_of_a_job_may_be_such_a_name(hub):
    ts.save({"up.weight": torch.zeros(2, 3)}, "zeros.pt")
    ts.save({"up.lora_A.weight": torch.ones(1, 3), "up.lora_B.weight": torch.ones(2, 1)}, "www/lora.safetensors")
    with pytest.warns(UserWarning, match="from the Hub"):
        ts.merge(["zeros.pt"], "sum.pt", method="task_arithmetic", base="owner/model", weights=[0.5])
    assert_holds("sum.pt", {"up.weight": STATE["up.weight"] / 2})
    with pytest.warns(UserWarning, match="from the Hub"):
        assert ts.diff("owner/model", STATE).equal
    with pytest.warns(UserWarning, match="from the Hub"):
        ts.save(STATE, "like/", like="owner/model")
    adapted = ts.load("zeros.pt", lora="hf.co/owner/model/blob/main/lora.safetensors")
    assert adapted["up.weight"].tolist() == [[1] * 3] * 2


def test_a_path_is_never_sent_to_the_hub(hub, tmp_path):
    for mistyped in ("runs/model.pt", "runs/last/model", "./owner/model", "owner/model/", tmp_path / "owner/model"):
        with pytest.raises(ts.TensorsmithError, match="can't read"):
            ts.open(mistyped)
    ts.save(local := {"w": torch.ones(1)}, "owner/model/")
    assert_holds("owner/model", local)
    with pytest.raises(ts.TensorsmithError, match=r"no such file or folder in owner.*write hf://owner/other"):
        ts.open("owner/other")
    assert not hub.requests


@pytest.mark.parametrize(
    ("address", "url"),
    [
        ("https://huggingface.co/owner/model", "hf://owner/model"),
        ("https://huggingface.co/owner/model.git", "hf://owner/model"),
        ("https://hf.co/owner/model/?library=transformers#usage", "hf://owner/model"),
        ("https://huggingface.co/owner/model/tree/main", "hf://owner/model@main"),
        ("https://huggingface.co/owner/model/tree/v1/text%20encoder", "hf://owner/model@v1/text encoder"),
        ("https://huggingface.co/owner/model/blob/main/a/b.pt?x=1", "hf://owner/model@main/a/b.pt"),
        ("https://huggingface.co/owner/model/blob/refs%2Fpr%2F3/b.pt", "hf://owner/model@refs/pr/3/b.pt"),
        ("https://huggingface.co/datasets/owner/model/blob/main/b.npy", "hf://datasets/owner/model@main/b.npy"),
    ],
)
def test_a_browser_s_address_means_the_files(hub, address, url):
    assert str(as_place(address)) == str(as_place(url))


def test_a_page_s_address_is_read_without_a_warning(hub, recwarn):
    assert_holds("https://huggingface.co/owner/model/blob/main/model.safetensors", STATE)
    assert not [each for each in recwarn if "Hub" in str(each.message)]
