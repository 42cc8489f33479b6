"""URLs, against servers on loopback."""

import json
import os
import uuid

import boto3
import pytest
import torch
from moto.server import ThreadedMotoServer
from oracles import assert_holds, assert_same
from web_server import COMMIT, serving

import tensorsmith as ts

STATE = {f"layers.{n}.weight": torch.randn(700, 1000) for n in range(4)} | {"bias": torch.randn(5)}


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setattr("tensorsmith.storage.remote.web._PAUSES", (0, 0))
    ts.save(STATE, tmp_path / "www" / "model.safetensors")
    with serving(tmp_path / "www") as server:
        yield server


def test_listing_and_taking_one_tensor_fetch_little(server):
    with ts.open(f"{server.url}/model.safetensors") as checkpoint:
        assert (list(checkpoint), len(server.requests)) == (list(STATE), 2)
        assert_same(checkpoint["layers.2.weight"], STATE["layers.2.weight"])
        assert sum(server.sent) < STATE["layers.2.weight"].nbytes + 2**18
        assert_same(checkpoint["layers.1.weight"][::20, 5:9].T, STATE["layers.1.weight"][::20, 5:9].T)


def test_listing_a_zip_takes_no_request_for_each_tensor(server):
    torch.save(state := {str(n): torch.randn(30, 1000).T for n in range(200)}, server.folder / "a b.pt")
    assert len(ts.open(f"{server.url}/a b.pt")) == 200
    assert len(server.requests) <= 4
    assert ts.diff(f"{server.url}/a%20b.pt", state).equal


@pytest.mark.parametrize("ending", ["", "/", "/model.safetensors.index.json"])
def test_a_sharded_folder_with_its_config(server, tmp_path, ending):
    ts.save(STATE, server.folder / "m", max_shard_size="6MB")
    (server.folder / "m/config.json").write_text("{}")
    ts.convert(f"{server.url}/m{ending}", f"{tmp_path}/copy/")
    assert_holds(tmp_path / "copy", STATE)
    assert (tmp_path / "copy/config.json").read_text() == "{}"


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ({"has_ranges": False}, "ignores range"),
        ({"cuts_short": True}, "cut short"),
        ({"failures": [403]}, "403"),
        ({"failures": [503] * 9}, "503"),
    ],
)
def test_a_bad_server_is_an_error_that_keeps_secrets(server, tmp_path, fault, cause):
    vars(server).update(fault)
    url = server.url.replace("//", "//me:p@secret@") + "/model.safetensors?signature=secret"
    with pytest.raises(ts.TensorsmithError, match=cause) as caught:
        ts.convert(url, tmp_path / "out.safetensors")
    assert "secret" not in str(caught.value)
    assert os.listdir(tmp_path) == ["www"]


def test_a_passing_failure_is_retried_and_output_keeps_secrets(server, cli):
    server.failures = [503]
    outcome = cli("inspect", f"{server.url}/model.safetensors?token=secret")
    assert (outcome.status, "secret" in outcome.out, "layers.{0..3}" in outcome.out) == (0, False, True)
    assert cli("inspect", f"{server.url}/nothing.pt").is_error("no such file")


def test_an_object_that_changes_is_an_error(server):
    checkpoint = ts.open(f"{server.url}/model.safetensors")
    ts.save({name: -tensor for name, tensor in STATE.items()}, server.folder / "model.safetensors", force=True)
    with pytest.raises(ts.TensorsmithError, match="changed while"):
        checkpoint["layers.3.weight"].tobytes()


def test_the_hub_is_read_at_one_commit(server, cli, tmp_path):
    environment = os.environ | {
        "HF_ENDPOINT": server.url,
        "HF_HOME": str(tmp_path / "hf"),
        "HF_TOKEN": "hf_secret",
        "HF_HUB_DISABLE_TELEMETRY": "1",
    }
    environment.pop("HF_HUB_OFFLINE", None)
    assert cli("convert", "hf://owner/model@v1", "out.safetensors", "--include", "bias", env=environment).status == 0
    assert_holds(tmp_path / "out.safetensors", {"bias": STATE["bias"]})
    assert {path for path in server.requests if "owner/model" in path} == {
        "/api/models/owner/model/revision/v1",
        f"/owner/model/resolve/{COMMIT}/model.safetensors",
    }
    assert cli("inspect", "hf://owner/gated", env=environment).is_error("gated", "HF_TOKEN")
    assert cli("inspect", "hf://owner/absent", env=environment).is_error("no such model")


@pytest.fixture(scope="module")
def s3_endpoint():
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    yield "http://{}:{}".format(*server.get_host_and_port())
    server.stop()


@pytest.fixture
def bucket(s3_endpoint, monkeypatch):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    settings = {
        "ENDPOINT_URL": s3_endpoint,
        "ACCESS_KEY_ID": "dummy",
        "SECRET_ACCESS_KEY": "dummy",
        "DEFAULT_REGION": "us-east-1",
    }
    settings |= {"EC2_METADATA_DISABLED": "true", "CONFIG_FILE": os.devnull, "SHARED_CREDENTIALS_FILE": os.devnull}
    for name, value in settings.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    return boto3.Session().resource("s3", endpoint_url=s3_endpoint).create_bucket(Bucket=uuid.uuid4().hex)


def keys(bucket):
    return [each.key for each in bucket.objects.all()]


def test_s3_output_has_the_bytes_of_local_output(bucket, tmp_path):
    url = f"s3://{bucket.name}"
    ts.save(STATE, tmp_path / "a.safetensors")
    ts.convert(tmp_path / "a.safetensors", f"{url}/a.safetensors", verify=True)
    assert bucket.Object("a.safetensors").get()["Body"].read() == (tmp_path / "a.safetensors").read_bytes()
    ts.convert(f"{url}/a.safetensors", f"{url}/m/", max_shard_size="6MB")
    assert len(json.load(bucket.Object("m/model.safetensors.index.json").get()["Body"])["weight_map"]) == 5
    assert_holds(f"{url}/m", STATE)
    with pytest.raises(ts.TensorsmithError, match="--force"):
        ts.save({"w": [1]}, f"{url}/m/")
    ts.save({"w": [1]}, f"{url}/m/", force=True)
    assert keys(bucket) == ["a.safetensors", "m/model.safetensors"]


def test_a_failed_upload_is_aborted_and_the_old_output_stays(bucket):
    ts.save({"w": [1]}, url := f"s3://{bucket.name}/m/")
    for shard_size in ("3MB", "1GB"):
        with pytest.raises(OverflowError):
            ts.save(
                {**STATE, "large": torch.ones(5_000_000), "bad": [1e9]},
                url,
                dtype="f16",
                max_shard_size=shard_size,
                force=True,
            )
        assert (keys(bucket), list(bucket.multipart_uploads.all())) == (["m/model.safetensors"], [])
    assert ts.open(url)["w"].tolist() == [1]


def test_an_s3_object_that_changes_is_an_error(bucket):
    ts.save(STATE, url := f"s3://{bucket.name}/a.safetensors")
    checkpoint = ts.open(url)
    ts.save({name: -tensor for name, tensor in STATE.items()}, url, force=True)
    with pytest.raises(ts.TensorsmithError, match="changed while"):
        checkpoint["layers.3.weight"].tobytes()
    with pytest.raises(ts.TensorsmithError, match="no such file"):
        ts.open(f"s3://{bucket.name}/nothing")


def test_odd_urls_give_one_message_and_keep_secrets(server, cli):
    with_password = server.url.replace("//", "//me:secret€@") + "/nothing?key=secret"
    for arguments in ([with_password], ["a.pt", with_password], ["http://me:secret@[127.0.0.1/x"]):
        outcome = cli("inspect", *arguments)
        assert outcome.is_error("127.0.0.1")
        assert "secret" not in outcome.err


def test_a_key_is_never_taken_for_a_glob(bucket):
    ts.save({"w": [1]}, f"s3://{bucket.name}/run[1]/")
    assert keys(bucket) == ["run[1]/model.safetensors"]
