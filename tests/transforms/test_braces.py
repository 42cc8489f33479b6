import fnmatch
import random
import shutil
import subprocess
from itertools import product

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import tensorsmith as ts
from tensorsmith.base.text import printable
from tensorsmith.cli.folding import fold
from tensorsmith.errors import ArgumentError
from tensorsmith.transforms.patterns import matcher

RANGES = ["0..2", "2..0", "1..12", "00..11", "1..010", "0..12..5", "11..0..-2", "-1..1", "-02..1", "a..c", "c..a..2"]
NAMES = ["".join(letters) for length in range(4) for letters in product("ab012.-", repeat=length)]


def random_glob(choose, depth=0):
    def part():
        kind = choose.random()
        if kind < 0.3 and depth < 2:
            return "{" + ",".join(random_glob(choose, depth + 1) for _ in range(choose.randint(2, 3))) + "}"
        if kind < 0.5:
            return "{" + choose.choice(RANGES) + "}"
        return choose.choice(["a", "b", "0", "1", "a.", "*", "?", "[ab]", "[!0]"])

    return "".join(part() for _ in range(choose.randint(0 if depth else 1, 2 if depth else 3)))


@pytest.mark.skipif(not shutil.which("bash"), reason="bash is the oracle")
def test_braces_mean_what_they_do_in_bash():
    choose = random.Random(0)
    globs = [glob for glob in (random_glob(choose) for _ in range(300)) if glob.count("..") < 4]
    globs += ["{a}", "{}", "{a,b", "a,b}", "{a,{b,0}", "{a{b,0}}", "{1..}", "{a..2}", "{0..2..0}", "{,}a", "{0..1}{a}"]
    script = "set -f\n" + "".join(f"echo :{glob}\n" for glob in globs)
    lines = subprocess.run(["bash"], input=script, capture_output=True, text=True, check=True).stdout.splitlines()
    for glob, line in zip(globs, lines, strict=True):
        words = {word[1:] for word in line.split()}
        names = {*NAMES, *(word for word in words if not set(word) & set("*?["))}
        expected = {name for word in (*words, glob) for name in fnmatch.filter(names, word)}
        assert set(filter(matcher(glob), names)) == expected, glob


PARTS = ["h", "0", "1", "2", "3", "7", "10", "01", "a*", "ab", "?", "[0]", "[", "]", "{0..1}", "{a,b}", "{", "}", ","]
NAME = st.builds(
    str.join, st.sampled_from("._/"), st.lists(st.sampled_from([*PARTS, "", "\n"]), min_size=1, max_size=3)
)


@given(st.lists(NAME, min_size=1, max_size=6), st.sets(st.integers(0, 12)), st.sets(st.integers(0, 3)), st.randoms())
@example([".w"], {0, 1}, set(), random.Random(0))
def test_a_folded_row_selects_exactly_its_members(stems, layers, experts, choose):
    names = {*stems, *(f"{n}{stem}" for n in layers for stem in stems), *(f"{n}.w" for n in layers)}
    names |= {f"{stem}.{n}.e.{e}" for stem in stems for n in layers for e in experts if choose.random() < 0.95}
    traits = {name: choose.random() < 0.1 for name in sorted(names)}
    selected = []
    for row in fold(traits.items()):
        members = list(filter(matcher(printable(row.name)), traits))
        if len(row.members) == 1:  # which is a name, and may have wildcards of its own
            assert row.name in members
            members = [row.name]
        else:  # a name may look like another row, and matches that row too
            members = [name for name in members if name != row.name]
        assert sorted(row.members) == members
        assert {traits[name] for name in members} == {row.traits}
        selected += members
    assert sorted(selected) == sorted(names)


@given(st.text("ab{},.*[]!0", max_size=8), st.text("ab{},.[]0", max_size=5))
def test_a_glob_still_matches_what_it_does_without_expansion(glob, filler):
    assert matcher(glob)(glob)
    name = glob.replace("*", filler)
    assert matcher(glob)(name) or not fnmatch.fnmatchcase(name, glob)


def test_a_brace_in_brackets_is_plain():
    assert list(filter(matcher("[{]a,b}.{0,1}"), ["{a,b}.0", "a.0", "[a.0"])) == ["{a,b}.0"]


def test_nothing_is_expanded_and_nothing_backtracks():
    names = ["h.0", "h.999999999999", "h.1000000000000", "h.07", "h."]
    assert list(filter(matcher("h.{0..999999999999}"), names)) == names[:2]
    for group in ("{a,a}", "{,a}", "{*,a*}", "*{a,aa}"):
        matches = matcher(group * 80 + "{b,c}")
        assert matches("a" * 80 + "b")
        assert not matches("a" * 80 + "d")
    with pytest.raises(ArgumentError, match="deep"):
        matcher("{a," * 5000 + "}" * 5000)


def test_rows_and_braces_on_the_command_line(cli, tmp_path):
    arrays = {f"h.{n}.{kind}_proj": np.ones((2, 3), "f4") for n in (0, 1, 2, 5, 10) for kind in "qkv"}
    ts.save(arrays, tmp_path / "a.safetensors")
    row = next(line.split()[0] for line in cli("inspect", "a.safetensors").out.splitlines() if "v_proj" in line)
    assert row == "h.{0..2,5,10}.v_proj"
    options = ["--exclude", row, "--permute", "h.{0,5}.{q,k}_proj=1,0", "--dtype=f16", "--keep-dtype=h.{1..5}.q*"]
    assert cli("convert", "a.safetensors", "b.safetensors", *options).status == 0
    with ts.open(tmp_path / "b.safetensors") as written:
        assert {name: (each.shape, each.dtype.name) for name, each in written.items()} == {
            f"h.{n}.{kind}_proj": (
                (3, 2) if n in (0, 5) else (2, 3),
                "float32" if kind == "q" and 1 <= n <= 5 else "float16",
            )
            for n in (0, 1, 2, 5, 10)
            for kind in "qk"
        }


def test_a_choice_that_matches_nothing_is_mentioned(tmp_path):
    state = {"a.q_proj": [1], "a.k_proj": [2], "a.v_proj": [3]}
    ts.save(state, tmp_path / "a.safetensors")
    result = ts.convert(tmp_path / "a.safetensors", tmp_path / "b.safetensors", include="*.{q, k,v}_proj")
    assert [note for note in result.left_out if "nothing" in note] == [
        "nothing for ' k' in --include '*.{q, k,v}_proj', which matches no name"
    ]
