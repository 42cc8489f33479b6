"""Output in subfolders has the guarantees of output in one folder."""

import errno
import itertools
import json
import os
import re
import shutil
import signal
import sys
import warnings
from pathlib import Path

import pytest
from s3_server import operation

import tensorsmith as ts
from tensorsmith.publishing import publication
from tensorsmith.publishing.remote import finish_interrupted
from tensorsmith.storage import system
from tensorsmith.storage.places import as_place

FAMILY = re.compile(r"(?:unet|vae|other)/w(\.v2)?(-\d)?\.safetensors(\.index(\.v2)?\.json)?")
INDEX, SHARD, ENTRY = "unet/w.safetensors.index.v2.json", "unet/w.v2-1.safetensors", "model_index.json"


def files_of(content, *names):
    return {name: f"{content} {name}".encode() for name in names}


OLD = files_of("old", SHARD, INDEX, "a/b-c.json", "a-b/c.json", ENTRY)
NEW = files_of("new", "unet/w.v2.safetensors", "a/b-c.json", "a-b/c.json", "empty/in/d.json", "x/y/z.json", ENTRY)
UNRELATED = files_of("mine", "README.md", "unet/notes.txt", "other/w.safetensors")


def plan(folder, files=NEW, force=True):
    return publication(folder, {name: len(data) for name, data in files.items()}, force=force, family=FAMILY)


def write(draft, files):
    for name, data in files.items():
        with draft.create(name, len(data)) as write_at:
            write_at(0, data)


def publish(folder, files=NEW, force=True, **options):
    with plan(folder, files, force).drafting("job", **options) as draft:
        write(draft, files)


def fill(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder


def old_folder(folder):
    """With a subfolder that is empty, and a file that is a link, as in the Hugging Face cache."""
    fill(folder, OLD | UNRELATED)
    (folder / "empty").mkdir()
    (folder / SHARD).rename(folder.parent / "blob")
    (folder / SHARD).symlink_to("../../blob")
    return folder


def visible(folder):
    paths = {path.relative_to(folder).as_posix(): path for path in folder.rglob("*")}
    return {name: path.read_bytes() for name, path in paths.items() if path.is_file() and ".tensorsmith-" not in name}


def snapshot(folder):
    """Of everything: a link's target, a file's bytes, and False for a folder."""
    return {
        path.relative_to(folder).as_posix(): os.readlink(path)
        if path.is_symlink()
        else path.is_file() and path.read_bytes()
        for path in folder.rglob("*")
    }


def no_links(*_):
    raise OSError(errno.EPERM, "Operation not permitted")


@pytest.fixture(autouse=True)
def no_syncs(monkeypatch):
    """They take most of the time, and matter only in a power cut."""
    monkeypatch.setattr(system, "sync", lambda path, **_: path.stat())


@pytest.fixture
def out(tmp_path):
    return old_folder(tmp_path / "out")


@pytest.fixture(params=["links", "no links"])
def file_system(request, monkeypatch):
    if request.param == "no links":
        monkeypatch.setattr(os, "link", no_links)


@pytest.mark.usefixtures("file_system")
def test_a_tree_is_replaced_and_the_rest_left_alone(out, tmp_path):
    with pytest.raises(ts.TensorsmithError, match="already exists"):
        plan(out, force=False)
    assert plan(out).replaced == [ENTRY, INDEX, SHARD, "a-b/c.json", "a/b-c.json"]
    publish(out)
    assert snapshot(out) == snapshot(fill(tmp_path / "expected", NEW | UNRELATED))
    assert (tmp_path / "blob").read_bytes() == OLD[SHARD]


@pytest.mark.parametrize("files", [NEW, files_of("new", "x/y/z.json")])
@pytest.mark.parametrize(("exists", "force"), [(False, False), (True, False), (True, True)])
def test_a_tree_is_written_where_there_was_none(tmp_path, files, exists, force):
    folder = tmp_path if exists else tmp_path / "out"
    assert plan(folder, files, force).replaced == []
    publish(folder, files, force)
    assert {name: data for name, data in snapshot(folder).items() if data} == files


@pytest.mark.usefixtures("file_system")
def test_a_failure_at_any_step_changes_nothing(tmp_path, monkeypatch):
    def failing(call):
        def fail_at_the_step(*arguments, **options):
            if next(countdown) == 0:
                raise OSError(errno.EIO, "Input/output error")
            return call(*arguments, **options)

        return fail_at_the_step

    for step in itertools.count():
        before = snapshot(out := old_folder(tmp_path / str(step)))
        countdown = itertools.count(step, -1)
        with monkeypatch.context() as patch:
            for name in ("rename", "replace", "symlink", "mkdir"):
                patch.setattr(os, name, failing(getattr(os, name)))
            try:
                publish(out)
            except ts.TensorsmithError:
                assert snapshot(out) == before, step
            else:
                assert visible(out) == NEW | UNRELATED, step
        if next(countdown) >= 0:
            break
    assert step > 20


def is_killed_at(step, folder):
    """Publishes in a child, which is killed before that many changes to the file system have been made."""
    countdown = itertools.count(step, -1)

    def count(event, _):
        if event in ("os.rename", "os.link", "os.symlink", "os.remove", "os.mkdir", "os.rmdir") and not next(countdown):
            os.kill(os.getpid(), signal.SIGKILL)

    if not (child := os.fork()):
        try:
            with plan(folder).drafting() as draft:
                write(draft, NEW)
                sys.addaudithook(count)
            os._exit(0)
        finally:
            os._exit(1)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, -signal.SIGKILL)
    return status != 0


def tidy(folder):
    """By a run that has none of the killed run's names."""
    publish(folder, {"next": b"next"})
    (folder / "next").unlink()
    for draft in folder.glob(".tensorsmith-*.tmp"):
        shutil.rmtree(draft)


def test_a_kill_at_any_step_leaves_the_old_tree_or_the_new_and_the_next_run_tidies_up(tmp_path):
    trees = [snapshot(old_folder(tmp_path / "old")), snapshot(fill(tmp_path / "new", NEW | UNRELATED))]
    seen = []
    for step in itertools.count():
        is_killed = is_killed_at(step, out := old_folder(tmp_path / str(step)))
        seen.append([OLD | UNRELATED, NEW | UNRELATED].index(visible(out)))
        tidy(out)
        assert snapshot(out) == trees[seen[-1]], step
        if not is_killed:
            break
    assert (seen, seen[0], seen[-2]) == (sorted(seen), 0, 1)


def test_a_subfolder_that_a_kill_left_can_be_renamed(tmp_path):
    for step in itertools.count():
        out = old_folder(tmp_path / str(step))
        assert is_killed_at(step, out)
        if (out / INDEX).is_symlink():
            break
    (out / "unet").rename(out / "backup")
    tidy(out)
    assert visible(out) == {name.replace("unet/", "backup/"): data for name, data in (OLD | UNRELATED).items()}


@pytest.mark.parametrize("way_out", ["", "current", "current/a/b", "links/a"])
def test_a_made_up_switch_moves_nothing_from_outside(tmp_path, way_out):
    outside = fill(tmp_path / "outside", files_of("secret", "key", "b/key", "a/b/key", "current/a/b/key"))
    (outside / "empty").mkdir()
    out, hidden = tmp_path / "out", tmp_path / "out/.tensorsmith-switch-0"
    (out / "a/b").mkdir(parents=True)
    (hidden / way_out).parent.mkdir(parents=True, exist_ok=True)
    (hidden / way_out).symlink_to(outside)
    if way_out == "links/a":
        (hidden / "current/a/b").mkdir(parents=True)
        (hidden / "current/a/b/key").symlink_to("nowhere")
        (hidden / "added/door/empty" / hidden.name).mkdir(parents=True)
    (out / "door").symlink_to(outside)
    (outside / "link").symlink_to(hidden / "current/key")
    (out / "a/b/key").symlink_to(hidden / "current/a/b/key")
    (out / "up").symlink_to(f"{hidden.name}/current/../../../outside/key")
    before = snapshot(outside)
    tidy(out)
    assert snapshot(outside) == before


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda path: path.symlink_to("../unet"), "is a symbolic link"),
        (lambda path: path.symlink_to("nowhere"), "is a symbolic link"),
        (Path.touch, "is not a folder"),
    ],
)
def test_what_stands_in_a_subfolder_s_place_is_refused_beforehand(out, make, cause):
    (out / "x").mkdir()
    make(out / "x/y")
    with pytest.raises(ts.TensorsmithError, match=f"x/y: it {cause}"):
        plan(out)


def test_a_subfolder_on_another_file_system_is_refused_beforehand(out, monkeypatch):
    lstat = Path.lstat
    mounted = os.stat_result((0o40755, 1, out.stat().st_dev + 1, *[0] * 7))
    monkeypatch.setattr(Path, "lstat", lambda path: mounted if path.name == "unet" else lstat(path))
    with pytest.raises(ts.TensorsmithError, match="unet: it is on another file system"):
        plan(out)


@pytest.mark.parametrize("names", [["../a"], ["/a"], ["a//b"], ["a/./b"], ["a/"], ["a", "a/b/c"]])
def test_names_that_make_no_tree_are_refused(tmp_path, names):
    with pytest.raises(ts.TensorsmithError, match="can't write '"):
        plan(tmp_path, files_of("new", *names))


def mode(path):
    return path.stat().st_mode & 0o777


def test_weights_get_the_permissions_of_those_beside_them(tmp_path):
    modes = {"unet/w.safetensors": 0o600, "vae/w.safetensors": 0o640, "vae": 0o750}
    fill(tmp_path, files_of("old", "unet/w.safetensors", "vae/w.safetensors"))
    for name, each in modes.items():
        (tmp_path / name).chmod(each)
    publish(tmp_path, new := files_of("new", "unet/w-1.safetensors", "vae/w-1.safetensors"))
    assert [mode(tmp_path / name) for name in (*new, "vae")] == list(modes.values())


def test_weights_don_t_get_the_permissions_of_a_tokenizer_that_goes_with_them(tmp_path):
    fill(tmp_path, files_of("old", "chat.jinja", "w.safetensors", "x.txt"))
    (tmp_path / "w.safetensors").chmod(0o600)
    new = files_of("new", "w-1.safetensors")
    with publication(tmp_path, dict.fromkeys(new, 19), force=True, family=re.compile(r"\w.*")).drafting() as draft:
        write(draft, new)
    assert mode(tmp_path / "w-1.safetensors") == 0o600


def test_a_private_subfolder_s_files_are_private_on_their_way(out, monkeypatch):
    (out / "unet").chmod(0o700)
    seen = set()
    monkeypatch.setattr(system, "sync", lambda *_, **__: seen.update(map(mode, out.glob(".*switch*/current/unet"))))
    with plan(out).drafting() as draft:
        write(draft, NEW)
        assert mode(draft.folder) == 0o700
    assert seen == {0o700}


def test_resume_takes_over_the_draft_with_the_most_files(out):
    finished = files_of("new", "x/y/z.json", "a/b-c.json")
    for files in (files_of("new", ENTRY), finished):
        fill(out / f".tensorsmith-job-durable-{len(files)}.tmp/new", files)
    with plan(out).drafting("job", resume=True) as draft:
        write(draft, {name: data for name, data in NEW.items() if name not in finished})
    assert visible(out) == NEW | UNRELATED


# On an object store

OLD_OBJECTS = files_of("old", SHARD, INDEX, "a/b/c.json", ENTRY)
NEW_OBJECTS = files_of("new", "unet/w.v2.safetensors", "a/b/c.json", ENTRY)


def upload(bucket, prefix, files):
    for name, data in files.items():
        bucket.put_object(Key=f"{prefix}/{name}", Body=data)
    return as_place(f"s3://{bucket.name}/{prefix}")


def download(bucket, prefix):
    objects = bucket.objects.filter(Prefix=f"{prefix}/")
    return {each.key.removeprefix(f"{prefix}/"): each.get()["Body"].read() for each in objects}


def publish_with_fault(s3_server, folder, fault):
    s3_server.fault = fault
    with warnings.catch_warnings(action="ignore"), pytest.raises(ts.TensorsmithError, match="Denied"):
        publish(folder, NEW_OBJECTS, request="request")
    s3_server.fault = lambda request: None


def cut_off_at(step):
    """From that change to the folder on, every write is refused. To the store, a kill is the same."""
    changes = []

    def fault(request):
        if request.method in ("GET", "HEAD"):
            return None
        if ".tensorsmith-" not in request.path:
            changes.append(request.path)
        return "refuse" if len(changes) > step else None

    return fault


@pytest.mark.parametrize("step", range(6))  # three removals and three copies
def test_a_replacement_that_is_cut_off_keeps_a_whole_model_and_is_finished(bucket, s3_server, step):
    publish_with_fault(s3_server, upload(bucket, "m", OLD_OBJECTS | UNRELATED), cut_off_at(step))
    left = download(bucket, "m")
    (draft,) = {name.partition("/")[0] for name in left if name.startswith(".")}
    assert {name: left[f"{draft}/{name}"] for name in NEW_OBJECTS} == NEW_OBJECTS
    assert (ENTRY in left) == (step == 0)
    assert SHARD in left or INDEX not in left
    folder = upload(bucket, "m", {})
    if step % 2:
        assert finish_interrupted(folder).request == "request"
    else:
        with plan(folder, NEW_OBJECTS).drafting("job", resume=True, request="request"):
            pass  # nothing needs uploading
    assert download(bucket, "m") == NEW_OBJECTS | UNRELATED


@pytest.mark.parametrize("old", [{}, OLD_OBJECTS])
def test_a_failure_before_anything_old_is_touched_leaves_nothing(bucket, s3_server, old):
    def fault(request):
        is_last_name = request.path.endswith(f"/m/{ENTRY}")
        return "refuse" if is_last_name and operation(request) == ("DELETE" if old else "COPY") else None

    folder = upload(bucket, "m", old | UNRELATED)
    assert sorted(plan(folder, NEW_OBJECTS).replaced) == sorted(old)
    publish_with_fault(s3_server, folder, fault)
    assert download(bucket, "m") == old | UNRELATED


def test_weights_written_in_a_subfolder_since_stop_the_finishing(bucket, s3_server):
    publish_with_fault(s3_server, upload(bucket, "m", OLD_OBJECTS), cut_off_at(3))
    with pytest.raises(ts.TensorsmithError, match=r"someone has written.*unet/w\.safetensors"):
        finish_interrupted(upload(bucket, "m", files_of("other", "unet/w.safetensors")))


def test_an_object_in_a_subfolder_s_place_is_refused_but_a_folder_marker_is_not(bucket):
    assert plan(upload(bucket, "m", {"unet/": b""}), NEW_OBJECTS).replaced == []
    with pytest.raises(ts.TensorsmithError, match="m/a: it is not a folder"):
        plan(upload(bucket, "m", {"a": b"mine"}), NEW_OBJECTS)


def with_journal(bucket, **changes):
    journal = {"version": 1, "request": None, "sizes": {"a": 1}, "removed": ["gone"], "before": {}} | changes
    return upload(bucket, "m", {".tensorsmith-0/a": b"a", ".tensorsmith-0/.journal.json": json.dumps(journal)})


def test_only_a_journal_of_our_version_that_stays_inside_is_followed(bucket):
    with pytest.raises(ts.TensorsmithError, match="journal version 2"):
        finish_interrupted(with_journal(bucket, version=2))
    assert finish_interrupted(with_journal(bucket, removed=["../outside"])) is None
    assert finish_interrupted(with_journal(bucket)).sizes == {"a": 1}
