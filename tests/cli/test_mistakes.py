"""What new users get wrong is named, with the way out."""

import errno
import io
from pathlib import Path

import pytest

import tensorsmith as ts


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "abc":
        ts.save({f"{name}.w": [1.0]}, f"{name}.npz")


@pytest.mark.parametrize(
    ("command", "phrase"),
    [
        ("convert a.npz b.npz c.npz", "the last argument, 'c.npz', is the output"),
        ("convert a.npz b.npz --last-wins", "the last argument, 'b.npz', is the output"),
        ("convert a.npz --include a* b* out.npz", "A glob needs quotes"),
        ("convert a.npz -o out.npz", "DST, with no flag"),
        ("convert a.npz out.npz --dtpye bf16", "Did you mean '--dtype'?"),
        ("convert a.npz out.npz --dtype bfloat", "Did you mean 'bfloat16'?"),
        ("covert a.npz out.npz", "Did you mean 'convert'? See `tensorsmith --help`."),
        ("convert a.npz out.npz --overflow saturated", "Did you mean 'saturate'?"),
        ("inspect a.npz --sort Size", "Did you mean 'size'?"),
        ("inspect a.npz --sort xyz", "). See `tensorsmith inspect --help`."),
        ("generate out.npz --tensor x=2 --fill nromal:0,1", "Did you mean 'normal'?"),
        ("convert a.npz out.onnx", "no format that can be written"),
        ("convert a.npz out.npz --rename *.w=x", "not a glob"),
        ("show a.w a.npz", "The file comes first"),
    ],
)
def test_on_the_command_line(cli, command, phrase):
    assert cli(*command.split()).is_error(phrase)


def test_patterns_that_match_in_no_source_are_mentioned():
    result = ts.convert(["a.npz", "b.npz", "c.npz"], "out.npz", exclude=["c*", "typo*"], rename=["^b=d", "modle="])
    assert result.tensors == ("a.w", "d.w")
    assert result.left_out == (
        "1 tensor by pattern",
        "nothing for --exclude 'typo*', which matches no name",
        "the rule 'modle=', which renames nothing",
    )


@pytest.mark.parametrize(
    ("call", "pattern"),
    [
        (lambda: ts.open(io.BytesIO()), "not BytesIO.*decode"),
        (lambda: ts.open(b"PK"), "not bytes"),
        (lambda: ts.verify(3), "not int"),
        (lambda: ts.convert("a.npz", None), "expected a path"),
        (lambda: ts.convert("a.npz", "d.npz", dtpye="bf16"), r"convert\(\) has no option 'dtpye'.*'dtype'"),
        (lambda: ts.generate("d.npz", tensor="x=2"), "Did you mean 'tensors'"),
        (lambda: ts.save({}, "d.npz", metadata="a=b"), "metadata must be a mapping"),
        (lambda: ts.diff("a.npz", "b.npz", root_a=["a"]), "root_a must be text"),
        (lambda: ts.inspect("a.npz", threads="2"), "threads must be an integer"),
    ],
)
def test_in_python(call, pattern):
    with pytest.raises(TypeError, match=pattern) as caught:
        call()
    assert isinstance(caught.value, ts.TensorsmithError)


def test_a_path_object_cant_end_in_a_slash():
    with pytest.raises(ts.TensorsmithError, match="a Path drops a slash"):
        ts.convert("a.npz", Path("out/"))


def test_a_root_where_no_name_has_a_prefix(cli, tmp_path):
    ts.save({"w": [1.0]}, tmp_path / "flat.safetensors")
    assert cli("inspect", "flat.safetensors", "--root", "a").is_error("leave the root out: 'w'")


@pytest.mark.parametrize("path", ["nothing.pt", "nothing/", "./there/nothing.pt", "there/nothing"])
@pytest.mark.parametrize("read", [ts.load, ts.open, ts.inspect])
def test_a_missing_file_is_the_error_that_torch_load_gives(tmp_path, monkeypatch, path, read):
    monkeypatch.chdir(tmp_path)
    Path("there").mkdir()
    with pytest.raises(FileNotFoundError, match="nothing") as caught:
        read(path)
    assert isinstance(caught.value, ts.TensorsmithError)
    assert caught.value.errno == errno.ENOENT
    assert "Errno" not in str(caught.value)


def test_an_existing_output_is_the_error_that_open_gives():
    with pytest.raises(FileExistsError) as caught:
        ts.convert("a.npz", "b.npz")
    assert caught.value.errno == errno.EEXIST
