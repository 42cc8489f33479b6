"""s3:// URLs, against moto on loopback. Whatever request fails, a whole model survives."""

import itertools
import json
import os
import re
import signal
import warnings
from contextlib import nullcontext

import pytest
import safetensors.torch
import torch
from oracles import assert_holds, assert_same
from s3_server import operation

import tensorsmith as ts
from tensorsmith.publishing.journal import Journal
from tensorsmith.storage.remote import s3
from tensorsmith.storage.remote.store import Stat

STATE = {f"layers.{n}.weight": torch.randn(700, 1000) for n in range(4)} | {"bias": torch.randn(5)}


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


def test_a_key_is_never_taken_for_a_glob(bucket):
    ts.save({"w": [1]}, f"s3://{bucket.name}/run[1]/")
    assert keys(bucket) == ["run[1]/model.safetensors"]


def test_a_public_bucket_needs_no_keys(bucket, s3_server, monkeypatch):
    ts.save({"w": [1]}, url := f"s3://{bucket.name}/m/")
    bucket.Object("m/model.safetensors").Acl().put(ACL="public-read")
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    assert ts.open(url)["w"].tolist() == [1]
    s3_server.fault = lambda request: None if request.path.endswith("model.safetensors") else "refuse"
    assert ts.open(f"{url}model.safetensors", dequantize=True)["w"].tolist() == [1]  # which looks for a config
    with pytest.raises(ts.TensorsmithError, match="no AWS credentials were found"):
        ts.open(f"{url}private.pt")


def test_a_denied_file_is_not_called_missing(bucket, s3_server):
    ts.save(STATE, url := f"s3://{bucket.name}/m/", max_shard_size="6MB")
    s3_server.fault = lambda request: "refuse" if "00002-of" in request.path else None
    with pytest.raises(ts.TensorsmithError, match=r"00002-of.*Forbidden"):
        ts.open(url)


def test_a_forked_child_reconnects_and_still_sees_a_change(bucket, in_a_fork):
    def read():
        try:
            return checkpoint["layers.2.weight"].tobytes()
        except ts.TensorsmithError as error:
            return str(error)

    ts.save(STATE, url := f"s3://{bucket.name}/a.safetensors")
    checkpoint = ts.open(url)
    assert in_a_fork(read) == STATE["layers.2.weight"].numpy().tobytes()
    assert_same(checkpoint["layers.1.weight"], STATE["layers.1.weight"])
    ts.save({name: -tensor for name, tensor in STATE.items()}, url, force=True)
    assert "changed while" in in_a_fork(read)


@pytest.mark.parametrize("size", [1, 2**27, 2**27 + 1, 10**12, 5 * 2**40])
def test_a_copy_s_parts_are_within_the_limits_of_s3(size):
    parts = s3.copied_parts(size)
    assert [0, *(part.stop for part in parts)] == [*(part.start for part in parts), size]
    assert len(parts) <= 10_000
    assert all(5 * 2**20 <= len(part) <= 5 * 2**30 for part in parts[:-1])


@pytest.mark.parametrize("refused", [None, "COPY part", "POST upload"])
def test_a_multipart_copy_is_completed_or_aborted(bucket, s3_server, monkeypatch, refused):
    monkeypatch.setattr(s3, "_SMALLEST_COPIED_PART", 5 * 2**20)
    ts.save({"w": [1]}, url := f"s3://{bucket.name}/a.safetensors")
    seen = []

    def fault(request):
        seen.append(operation(request))
        return "refuse" if seen[-1] == refused and ".tensorsmith-" not in request.path else None

    s3_server.fault = fault
    with pytest.raises(ts.TensorsmithError, match="Denied") if refused else nullcontext():
        ts.save(STATE, url, force=True)
    assert "COPY part" in seen
    assert (keys(bucket), list(bucket.multipart_uploads.all())) == (["a.safetensors"], [])
    assert_holds(url, {"w": torch.tensor([1])} if refused else STATE)


@pytest.mark.parametrize(("name", "options"), [("a.safetensors", {}), ("folder/", {"max_shard_size": "6MB"})])
def test_copying_into_place_is_a_pass_of_its_own(bucket, monkeypatch, side_passes, name, options):
    monkeypatch.setattr(s3, "_SMALLEST_COPIED_PART", 5 * 2**20)
    for force in (False, True):
        side_passes.clear()
        size = sum(ts.save(STATE, f"s3://{bucket.name}/{name}", force=force, **options).files.values())
        counts = [(done, total) for action, done, total in side_passes if action == "Copying into place"]
        assert counts[-1] == (size, size)
        assert max(later - done for (done, _), (later, _) in itertools.pairwise([(0, size), *counts])) <= 5 * 2**20


def test_an_upload_whose_start_was_never_confirmed_is_aborted(bucket, s3_server):
    s3_server.fault = lambda request: "lose" if operation(request) == "POST uploads" else None
    with pytest.raises(ts.TensorsmithError, match="Denied"):
        ts.save(STATE, f"s3://{bucket.name}/a.safetensors")
    assert (keys(bucket), list(bucket.multipart_uploads.all())) == ([], [])


def test_a_draft_that_cant_be_deleted_is_reported(bucket, s3_server, cli):
    s3_server.fault = lambda request: "refuse" if request.method == "DELETE" else None
    outcome = cli("generate", f"s3://{bucket.name}/a.safetensors", "--tensor", "w=2")
    draft = keys(bucket)[0].partition("/")[0]
    assert (outcome.status, outcome.err.startswith(f"warning: s3://{bucket.name}/{draft} ")) == (0, True)


# Replacing a model. Its matrices are square, so that only values show a permutation that was made twice.

OLD = {name: torch.arange(4.0).reshape(2, 2) + number for number, name in enumerate("ab")}
NEW = {name: tensor.T.half() for name, tensor in OLD.items()}
CHANGES = {"permute": "*=1,0", "dtype": "f16", "max_shard_size": 8, "force": True}


class Folder:
    """A model in a bucket, read with boto3 and safetensors."""

    def __init__(self, bucket, tmp_path, name, shard_size=16):
        self.bucket, self.prefix, self.url = bucket, f"{name}/", f"s3://{bucket.name}/{name}/"
        ts.save(OLD, local := tmp_path / str(name), max_shard_size=shard_size)
        (local / "config.json").write_text('{"dtype": "float32"}')
        (local / "tokenizer.json").write_text("{}")
        for file in local.iterdir():
            bucket.put_object(Key=self.prefix + file.name, Body=file.read_bytes())

    def names(self):
        return [each.key.removeprefix(self.prefix) for each in self.bucket.objects.filter(Prefix=self.prefix)]

    def read(self, name):
        return self.bucket.Object(self.prefix + name).get()["Body"].read()

    def model(self, inside=""):
        """ "old", "new" or None if it has no entry point. Whatever has one must be whole, and unmixed."""
        names = self.names()
        if f"{inside}model.safetensors" in names:
            files = {"model.safetensors"}
        elif f"{inside}model.safetensors.index.json" in names:
            files = set(json.loads(self.read(f"{inside}model.safetensors.index.json"))["weight_map"].values())
        else:
            return None
        weights = {}
        for file in files:
            weights |= safetensors.torch.load(self.read(inside + file))
        is_old = json.loads(self.read(f"{inside}config.json"))["dtype"] == "float32"
        torch.testing.assert_close(weights, OLD if is_old else NEW, rtol=0, atol=0)
        return "old" if is_old else "new"


def at_step(step, fault, methods):
    """`fault` is told how many requests with these methods have come since that step."""

    def gate(request):
        gate.steps += request.method in methods
        return fault(gate.steps - 1 - step) if request.method in methods or gate.steps > step + 1 else None

    gate.steps = 0
    return gate


def interrupt(since):
    if since == 0:
        os.kill(os.getpid(), signal.SIGINT)


WRITES = ("PUT", "POST", "DELETE")
FAULTS = {  # with the methods that they strike, and the size of the old model's shards
    "refused": (lambda since: "refuse" if since == 0 else None, (*WRITES, "GET", "HEAD"), 99),
    "reply lost": (lambda since: "lose" if since == 0 else None, WRITES, 16),
    "cut off": (lambda since: "refuse" if since >= 0 else None, WRITES, 16),  # to the store, a kill is the same
    "ctrl-c": (interrupt, WRITES, 16),
}


@pytest.fixture
def ctrl_c_works():
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    yield
    signal.signal(signal.SIGINT, previous)


@pytest.mark.usefixtures("ctrl_c_works")
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_at_any_request_leaves_a_whole_model_and_a_rerun_finishes(bucket, s3_server, tmp_path, fault):
    strike, methods, old_shard_size = FAULTS[fault]
    states = []
    for step in itertools.count():
        folder = Folder(bucket, tmp_path, step, old_shard_size)
        s3_server.fault = gate = at_step(step, strike, methods)
        error = None
        with warnings.catch_warnings(record=True) as warned:
            warnings.simplefilter("always")
            try:
                ts.convert(folder.url, folder.url, **CHANGES)
            except (ts.TensorsmithError, KeyboardInterrupt) as caught:
                error = caught
        s3_server.fault = lambda request: None
        said = " ".join(map(str, [error, *(each.message for each in warned)]))
        drafts = {name.partition("/")[0] for name in folder.names() if name.startswith(".")}
        assert all(draft in said for draft in drafts), step
        states.append(folder.model())
        if states[-1] is None:
            assert (fault != "ctrl-c", folder.model(inside=f"{drafts.pop()}/")) == (True, "new"), step
        assert error or states[-1] == "new"
        if states[-1] is None or "same command again" in said:
            with warnings.catch_warnings(action="ignore"):
                assert ts.convert(folder.url, folder.url, **CHANGES).tensors == ("a", "b")
            assert (folder.model(), "tokenizer.json" in folder.names()) == ("new", True), step
            assert not any(".journal.json" in name and not name.endswith(".new") for name in folder.names()), step
        if gate.steps <= step:
            break
    assert (states[0], states[-1], None in states) == ("old", "new", fault != "ctrl-c")
    assert list(bucket.multipart_uploads.all()) == [] or fault == "cut off"


def test_a_store_that_refuses_every_copy_keeps_the_old_model(bucket, s3_server, tmp_path):
    folder = Folder(bucket, tmp_path, "m")
    before = folder.names()
    s3_server.fault = lambda request: "refuse" if operation(request) == "COPY" else None
    with pytest.raises(ts.TensorsmithError, match="Denied"):
        ts.convert(folder.url, folder.url, **CHANGES)
    assert (folder.model(), folder.names()) == ("old", before)


def test_a_failure_in_a_new_folder_is_undone(bucket, s3_server):
    s3_server.fault = lambda request: "lose" if operation(request) == "COPY" and "00002-of" in request.path else None
    with pytest.raises(ts.TensorsmithError, match="Denied"):
        ts.save(OLD, f"s3://{bucket.name}/m/", max_shard_size=16)
    assert keys(bucket) == []


def stop_halfway(s3_server, source, folder):
    s3_server.fault = lambda request: "refuse" if operation(request) == "COPY" and "00002-of" in request.path else None
    with pytest.raises(ts.TensorsmithError, match="same command again") as caught:
        ts.convert(source, folder.url, **CHANGES)
    s3_server.fault = lambda request: None
    return re.search(r"whole in (\S+),", str(caught.value))[1]


@pytest.mark.parametrize("resume", [False, True])
def test_a_rerun_from_another_source_finishes_too(bucket, s3_server, tmp_path, resume):
    folder, uploads = Folder(bucket, tmp_path, "m"), []
    assert_holds(stop_halfway(s3_server, tmp_path / "m", folder), NEW)
    s3_server.fault = lambda request: uploads.append(request.path) if operation(request) == "PUT part" else None
    ts.convert(tmp_path / "m", folder.url, **CHANGES, resume=resume)
    assert (folder.model(), [name for name in folder.names() if name.startswith(".")]) == ("new", [])
    assert any(path.endswith(".safetensors") for path in uploads) != resume


def test_only_the_same_forced_command_finishes_quietly(bucket, s3_server, tmp_path):
    folder = Folder(bucket, tmp_path, "m")
    stop_halfway(s3_server, folder.url, folder)
    for options in ({"force": False}, {"dry_run": True}):
        with pytest.raises(ts.TensorsmithError, match=r"unfinished.*\.tensorsmith-"):
            ts.convert(folder.url, folder.url, **CHANGES | options)
    assert folder.model() is None
    with pytest.raises(ts.TensorsmithError, match="with other options"):
        ts.convert(folder.url, folder.url, **CHANGES | {"max_shard_size": 99})
    assert folder.model() == "new"


@pytest.mark.parametrize("shard_size", [8, 99])
def test_an_old_draft_never_replaces_what_was_uploaded_since(bucket, s3_server, tmp_path, shard_size):
    """With shards of 8 bytes, the other model's files have the names and the sizes of the draft's."""
    folder = Folder(bucket, tmp_path, "m")
    draft = stop_halfway(s3_server, folder.url, folder)
    other = {name: -tensor for name, tensor in NEW.items()}
    for file in ts.save(other, tmp_path / "other", max_shard_size=shard_size).files:
        bucket.put_object(Key=f"m/{file.name}", Body=file.read_bytes())
    with pytest.raises(ts.TensorsmithError, match="someone has written") as caught:
        ts.convert(folder.url, folder.url, **CHANGES)
    assert_holds(folder.url, other)
    assert "delete" not in str(caught.value)  # the draft may be the only copy
    source, destination = re.search(r"convert (\S+) (\S+) --force", str(caught.value)).groups()
    with pytest.warns(UserWarning, match=re.escape(draft)):
        ts.convert(source, destination, force=True)
    assert folder.model() == "new"


def test_the_finishing_command_takes_no_file_for_a_leftover(bucket, s3_server, tmp_path):
    folder = Folder(bucket, tmp_path, "m")
    bucket.put_object(Key="m/generation_config.json", Body=b"{}")
    draft = stop_halfway(s3_server, folder.url, folder)
    with pytest.warns(UserWarning, match=re.escape(draft)):
        assert ts.convert(f"{draft}/", folder.url, force=True).warnings == ()
    assert folder.model() == "new"


def test_finishing_never_removes_a_file_that_was_uploaded_since():
    entries = Journal(None, {"model.safetensors": 8}, ["chat_template.jinja"], {"chat_template.jinja": "old"})
    assert entries.written_since({"chat_template.jinja": Stat(1, "old")}) == []
    assert entries.written_since({"chat_template.jinja": Stat(1, "new")}) == ["chat_template.jinja"]


@pytest.mark.parametrize("is_begun", [False, True])
def test_other_files_that_change_meanwhile_make_no_difference(bucket, s3_server, tmp_path, is_begun):
    folder = Folder(bucket, tmp_path, "m")
    methods = []

    def cut_off(request):
        methods.append(request.method)
        return "refuse" if methods.count("DELETE") > is_begun else None

    s3_server.fault = cut_off
    with pytest.raises(ts.TensorsmithError, match="same command again"):
        ts.convert(folder.url, folder.url, **CHANGES)
    s3_server.fault = lambda request: None
    bucket.Object("m/tokenizer.json").delete()
    bucket.put_object(Key="m/README.md", Body=b"new")
    with warnings.catch_warnings(action="ignore"):
        ts.convert(folder.url, folder.url, **CHANGES)
    assert (folder.model(), [name for name in folder.names() if name.startswith(".")]) == ("new", [])


def test_another_write_leaves_a_kept_draft_alone(bucket, s3_server, tmp_path):
    folder = Folder(bucket, tmp_path, "m")
    draft = stop_halfway(s3_server, folder.url, folder)
    with pytest.warns(UserWarning, match=re.escape(draft)):
        written = ts.save({"w": [1]}, folder.url, force=True).files
    assert_holds(draft, NEW)
    (path,) = ts.save({"w": [2]}, f"{folder.url}model.safetensors", force=True).files
    assert (len(written), ts.open(path)["w"].tolist()) == (1, [2])


@pytest.mark.usefixtures("ctrl_c_works")
@pytest.mark.parametrize(("fault", "said"), [(None, "was complete"), ("refuse", "whole in .*tensorsmith convert")])
def test_ctrl_c_does_not_hide_how_a_publication_ended(bucket, s3_server, tmp_path, fault, said):
    def interrupt_the_last_copy(request):
        if operation(request) == "COPY" and request.path.endswith("/m/model.safetensors"):
            interrupt(0)
            return fault
        return None

    folder, s3_server.fault = Folder(bucket, tmp_path, "m"), interrupt_the_last_copy
    with pytest.warns(UserWarning, match=said), pytest.raises(KeyboardInterrupt):
        ts.save(NEW, folder.url, force=True)
