"""hf:// URLs, against a stand-in for the Hub and its CDN on loopback."""

import os
import shutil
import threading

import pytest
import torch
from huggingface_hub import constants, hf_hub_download
from oracles import assert_holds
from web_server import COMMIT, serving_as_hub, sha256_of

import tensorsmith as ts

STATE = {f"layers.{n}.weight": torch.full((1500, 1000), float(n)) for n in range(4)} | {"bias": torch.arange(5.0)}
MODEL, RESOLVE = "hf://owner/model", f"/owner/model/resolve/{COMMIT}/model.safetensors"


@pytest.fixture
def hub(tmp_path, monkeypatch, waits):
    ts.save(STATE, tmp_path / "www/model.safetensors")
    with serving_as_hub(tmp_path / "www") as hub:
        settings = {"ENDPOINT": hub.url, "HF_HUB_CACHE": str(tmp_path / "cache"), "HF_HUB_OFFLINE": False}
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setenv("HF_TOKEN", "hf_secret")
        yield hub


def test_a_file_is_resolved_once_at_one_commit_and_the_token_stays_off_the_cdn(hub, tmp_path):
    ts.convert(f"{MODEL}@v1", tmp_path / "out.safetensors")
    assert_holds(tmp_path / "out.safetensors", STATE)
    assert (hub.requests, len(hub.cdn.requests) > 8) == (["/api/models/owner/model/revision/v1", RESOLVE], True)
    assert {headers["Authorization"] for _, headers, _ in hub.seen} == {"Bearer hf_secret"}
    assert {headers["Authorization"] for _, headers, _ in hub.cdn.seen} == {None}


@pytest.mark.parametrize("signs_ranges", [False, True])
def test_a_link_that_stops_working_is_renewed_once_for_all_threads(hub, tmp_path, signs_ranges):
    hub.cdn.signs_ranges = signs_ranges
    checkpoint = ts.open(MODEL)
    if not signs_ranges:
        hub.cdn.links.update(dict.fromkeys(hub.cdn.links, "expired"))
    ts.save(checkpoint, tmp_path / "out.safetensors")
    assert_holds(tmp_path / "out.safetensors", STATE)
    assert hub.requests.count(RESOLVE) == 2


def test_a_link_whose_server_stays_down_is_renewed(hub):
    checkpoint, (dead,) = ts.open(MODEL), hub.cdn.links
    hub.cdn.intercept = lambda it: it.path == dead and it.start(503)
    assert ts.diff(checkpoint, STATE).equal
    assert hub.requests.count(RESOLVE) == 2


def test_settings_that_no_request_can_carry_are_named(hub, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_secret€")
    with pytest.raises(ts.TensorsmithError, match="the token"):
        ts.open(MODEL)
    monkeypatch.setattr(constants, "ENDPOINT", "127.0.0.1")
    with pytest.raises(ts.TensorsmithError, match="HF_ENDPOINT"):
        ts.open(MODEL)


def test_faults_of_the_listing_the_resolver_and_the_cdn_are_retried(hub):
    hub.failures = [429, 500]
    checkpoint = ts.open(MODEL)
    hub.cdn.links.update(dict.fromkeys(hub.cdn.links, "expired"))
    hub.failures, hub.cdn.failures = [503, 429], [408, 502]
    assert ts.diff(checkpoint, STATE).equal
    assert hub.failures == hub.cdn.failures == []


def test_a_listing_that_never_comes_is_an_error(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", 0.05)
    hub.intercept = lambda _: not threading.Event().wait(1)
    with pytest.raises(ts.TensorsmithError, match="doesn't answer in time"):
        ts.open(MODEL)


def test_refusals_name_their_cause(hub):
    for url, cause in (("hf://owner/gated", "gated.*HF_TOKEN"), ("hf://datasets/owner/absent", "no such dataset")):
        with pytest.raises(ts.TensorsmithError, match=cause):
            ts.open(url)
    gated = {"X-Error-Code": "GatedRepo"}
    hub.intercept = lambda it: it.path == RESOLVE and it.start(403, 0, gated)  # anyone may list such a model
    with pytest.raises(ts.TensorsmithError, match="gated"):
        ts.open(MODEL)
    hub.intercept = lambda it: it.start(200, 2) and it.wfile.write(b"{}")
    with pytest.raises(ts.TensorsmithError, match="HF_ENDPOINT"):
        ts.open(MODEL)


def test_a_dataset(hub):
    assert_holds("hf://datasets/owner/model@refs/convert/parquet/model.safetensors", STATE)
    assert [target for target, _, _ in hub.seen] == [
        "/api/datasets/owner/model/revision/refs%2Fconvert%2Fparquet?blobs=true",
        f"/datasets{RESOLVE}",
    ]


def cache(hub, commit):
    """As huggingface_hub lays it out, which the test of working offline confirms."""
    file, root = hub.folder / "model.safetensors", hub.folder.parent / "cache/models--owner--model"
    for folder in ("blobs", "refs", f"snapshots/{commit}"):
        (root / folder).mkdir(parents=True)
    blob = shutil.copy(file, root / "blobs" / sha256_of(file))
    (root / "snapshots" / commit / file.name).symlink_to(f"../../blobs/{blob.name}")
    (root / "refs/main").write_text(commit)
    return blob


@pytest.mark.parametrize("commit", [COMMIT, "a" * 40])
def test_a_cached_file_is_not_fetched_unless_it_is_incomplete(hub, commit):
    blob = cache(hub, commit)
    assert_holds(MODEL, STATE)
    assert (ts.verify(MODEL).tensors, RESOLVE in hub.requests) == (len(STATE), False)
    os.truncate(blob, 1000)
    assert_holds(MODEL, STATE)
    assert RESOLVE in hub.requests


def test_the_cache_s_older_content_is_not_taken(hub):
    cache(hub, "a" * 40)
    ts.save(newer := {name: -tensor for name, tensor in STATE.items()}, hub.folder / "model.safetensors", force=True)
    assert_holds(MODEL, newer)


def test_offline_only_the_cache_is_read(hub, monkeypatch):
    blob = cache(hub, COMMIT)
    hub.intercept = lambda it: it.start(503)
    with pytest.raises(ts.TensorsmithError, match="set HF_HUB_OFFLINE=1"):
        ts.open(MODEL)
    hub.requests.clear()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert blob.samefile(hf_hub_download("owner/model", "model.safetensors", local_files_only=True))
    for url in (MODEL, f"{MODEL}@{COMMIT}/model.safetensors"):
        assert_holds(url, STATE)
    for url in ("hf://owner/other", f"{MODEL}@v1", f"{MODEL}/other.bin"):
        with pytest.raises(ts.TensorsmithError, match="HF_HUB_OFFLINE is set"):
            ts.open(url)
    assert hub.requests == []


def test_the_command_takes_its_settings_from_the_environment(hub, cli, tmp_path):
    settings = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "hf"), "HF_HUB_OFFLINE": "0"}
    environment = os.environ | settings | {"HF_HUB_DISABLE_IMPLICIT_TOKEN": "1"}
    assert cli("convert", MODEL, "out.safetensors", "--include", "bias", env=environment).status == 0
    assert_holds(tmp_path / "out.safetensors", {"bias": STATE["bias"]})
    assert {headers["Authorization"] for _, headers, _ in hub.seen} == {None}
