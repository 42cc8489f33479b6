"""Finding the examples in a page of the manual, and running them in the current folder."""

import doctest
import re
import shlex
import subprocess
import sys
import warnings
from pathlib import Path

ROOT = Path(__file__).parents[2]
_COMMAND = f'tensorsmith() {{ {shlex.quote(sys.executable)} -m tensorsmith "$@"; }}\n'


def blocks(text):
    """Each one's language and content."""
    return re.findall(r"```(\w*)\n(.*?)```", text, re.DOTALL)


def transcript(block):
    """Each command of a console block, and what is shown under it."""
    return [example.split("\n", 1) for example in re.split(r"(?m)^\$ ", block)[1:]]


def printed_by(line):
    """Both streams, as a terminal shows them. The status must be the one that goes with the verdict."""
    done = subprocess.run(["bash", "-c", _COMMAND + line], capture_output=True, text=True, timeout=120)
    assert done.returncode == done.stdout.startswith(("DIFFERENT:", "FAULTY:", "SUSPECT:")), (line, done.stderr)
    assert all(each.startswith("warning: ") for each in done.stderr.splitlines()), (line, done.stderr)
    return done.stderr + done.stdout


def _run_console(block, _):
    for line, shown in transcript(block):
        pattern, printed = re.sub(r" in [\d.]+ s", " in ... s", shown), printed_by(line)
        assert doctest.OutputChecker().check_output(pattern, printed, doctest.ELLIPSIS), (line, printed)


def _run_shell(block, _):
    """Other programs, such as pip, are not ours to run."""
    for line in block.replace("\\\n", "").splitlines():
        if line.startswith("tensorsmith"):
            assert "warning:" not in printed_by(line), line


def _run_session(block, names):
    test = doctest.DocTestParser().get_doctest(block, names, "the manual", None, 0)
    assert not doctest.DocTestRunner().run(test, clear_globs=False).failed
    names.update(test.globs)


def _write_recipe(block, _):
    """Its first line is a comment with its name."""
    Path(block.split()[1]).write_text(block)


_RUNNERS = {"console": _run_console, "sh": _run_shell, "pycon": _run_session, "python": exec, "yaml": _write_recipe}


def follow(text):
    """Runs all its examples in turn. Gives Python's variables afterwards, and the text of its warnings."""
    names = {}
    with warnings.catch_warnings(record=True, action="always", category=UserWarning) as caught:
        for language, block in blocks(text):
            _RUNNERS[language](block, names)
    return names, [str(each.message) for each in caught if each.category is UserWarning]
