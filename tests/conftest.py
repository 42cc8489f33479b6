import functools
import json
import multiprocessing
import os
import subprocess
import sys
import uuid
from contextlib import nullcontext
from dataclasses import dataclass

import pytest
import simulated_cupy
from hypothesis import HealthCheck, settings

import tensorsmith as ts
from tensorsmith import _native
from tensorsmith.base import passes
from tensorsmith.sources import computed, gather, memory, prerequisite, product, source
from tensorsmith.streaming import chunking

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=150, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_configure(config):
    config.addinivalue_line("markers", "consumer: asks a program that uses our output, and skips if that is missing")


def failing_if_skipped(report):
    """With TENSORSMITH_REQUIRE_CONSUMERS=1, as in .ci/run, a consumer can't go unasked."""
    if report.skipped and os.environ.get("TENSORSMITH_REQUIRE_CONSUMERS") and not hasattr(report, "wasxfail"):
        report.outcome, report.longrepr = "failed", f"This may not be skipped here. {report.longrepr[-1]}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    return failing_if_skipped(report) if item.get_closest_marker("consumer") else report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    """A module that is skipped while it is imported has no marks yet, so each such module counts."""
    return failing_if_skipped((yield))


@pytest.fixture(params=_native.instruction_sets())
def instruction_set(request):
    """Runs a test once for each build of the kernels that this processor supports."""
    before = _native.instruction_set()
    _native.use_instruction_set(request.param)
    yield request.param
    _native.use_instruction_set(before)


@pytest.fixture
def tiny_chunks(monkeypatch):
    """Makes small tensors cross the boundaries of chunks, tasks and staging buffers."""
    for module in (source, chunking, memory, product):
        monkeypatch.setattr(module, "CHUNK_BYTES", 96)
    for module in (source, chunking):
        monkeypatch.setattr(module, "WIDE_CHUNK_BYTES", 256)
    monkeypatch.setattr(computed, "_CHUNK_BYTES", 200)
    monkeypatch.setattr(product, "_SLAB_BYTES", 64)
    monkeypatch.setattr(prerequisite, "_MOST_KEPT_BYTES", 32)
    monkeypatch.setattr(chunking, "_TASK_BYTES", 512)
    monkeypatch.setattr(chunking, "_SMALL_BYTES", 96)
    monkeypatch.setattr(chunking, "_ITEMS_IN_A_BATCH", 3)
    monkeypatch.setattr(gather, "_STAGING_BYTES", 512)
    monkeypatch.setattr(gather, "_GAP_BYTES", 16)


@pytest.fixture(params=["cpu", "cuda:0"])
def device(request):
    """TENSORSMITH_SIMULATE_CUDA=1 runs the GPU's tests on a stand-in for CuPy, which checks our logic but no GPU."""
    if request.param != "cpu" and os.environ.get("TENSORSMITH_SIMULATE_CUDA"):
        request.getfixturevalue("simulated_cuda")
    try:
        ts.Manager(device=request.param).close()
    except ts.TensorsmithError as error:
        pytest.skip(str(error))
    return request.param


@pytest.fixture
def simulated_cuda(monkeypatch, tmp_path_factory):
    from tensorsmith.engines import cuda

    for name, module in simulated_cupy.modules(tmp_path_factory.getbasetemp()).items():
        monkeypatch.setitem(sys.modules, name, module)
    for cached in (cuda.default_engine, cuda._kernel):
        cached.cache_clear()
    yield sys.modules["cupy"]
    for cached in (cuda.default_engine, cuda._kernel):
        cached.cache_clear()


class Waits(list):
    def then(self):
        """What happens during each."""


@pytest.fixture
def waits(monkeypatch):
    """The seconds of each pause between retries, none of which really pass."""
    seconds = Waits()
    monkeypatch.setattr("tensorsmith.storage.waiting.wait", lambda each: (seconds.append(each), seconds.then()))
    return seconds


@pytest.fixture
def side_passes():
    """What the bars would show, as (action, bytes done, bytes in all)."""
    seen = []
    token = passes.display.set(lambda action: nullcontext(lambda done, total: seen.append((action, done, total))))
    yield seen
    passes.display.reset(token)


@pytest.fixture
def in_a_fork():
    """Gives a function's result in a child process, as a data loader's worker would call it."""

    def run(function):
        context = multiprocessing.get_context("fork")
        receiver, sender = context.Pipe(duplex=False)
        child = context.Process(target=lambda: sender.send(function()))
        child.start()
        sender.close()
        try:
            assert receiver.poll(60)
            return receiver.recv()
        finally:
            child.kill()
            child.join()

    return run


@pytest.fixture(scope="session")
def s3_server():
    from botocore.loaders import JSONFileLoader
    from s3_server import serving_s3

    # Every client would parse megabytes about endpoints, which is most of a small job's time.
    load = JSONFileLoader().load_file
    load_once = functools.cache(load)
    with serving_s3() as server, pytest.MonkeyPatch.context() as patch:
        patch.setattr(JSONFileLoader, "load_file", lambda _, path: (load_once if "endpoint" in path else load)(path))
        yield server


@pytest.fixture
def bucket(s3_server, monkeypatch):
    """With an environment that leads to it, and to no real credentials or service."""
    import boto3

    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    settings = {
        "ENDPOINT_URL": s3_server.url,
        "ACCESS_KEY_ID": "dummy",
        "SECRET_ACCESS_KEY": "dummy",
        "DEFAULT_REGION": "us-east-1",
        "EC2_METADATA_DISABLED": "true",
        "CONFIG_FILE": os.devnull,
        "SHARED_CREDENTIALS_FILE": os.devnull,
    }
    for name, value in settings.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    s3_server.fault = lambda request: None
    return boto3.Session().resource("s3", endpoint_url=s3_server.url).create_bucket(Bucket=uuid.uuid4().hex)


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out, parse_constant=pytest.fail)

    def is_error(self, *phrases):
        """Exit 2, and one line on stderr that has all the phrases."""
        assert (self.status, self.out) == (2, ""), self
        assert self.err.startswith("error: "), self.err
        assert self.err.count("\n") == 1, self.err
        return all(phrase in self.err for phrase in phrases)


@pytest.fixture
def cli(tmp_path):
    """Runs the real command line, in the test's folder."""

    def run(*arguments, **options):
        command = [sys.executable, "-m", "tensorsmith", *map(str, arguments)]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120, **options)
        return Outcome(done.returncode, done.stdout, done.stderr)

    return run


@pytest.fixture
def peak_mebibytes(tmp_path):
    """The peak memory of a command. A child's starts at its parent's, so a small process launches it."""
    launcher = (
        "import os, sys\n"
        "_, status, usage = os.wait4(os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ), 0)\n"
        "print(os.waitstatus_to_exitcode(status), usage.ru_maxrss / (2**20 if sys.platform == 'darwin' else 2**10))"
    )

    def run(*arguments, status=0):
        command = [sys.executable, "-c", launcher, sys.executable, "-m", "tensorsmith", *map(str, arguments)]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
        exit_status, mebibytes = done.stdout.split()[-2:]
        assert int(exit_status) == status, done.stderr
        return float(mebibytes)

    return run


@pytest.fixture
def file(tmp_path):
    def write(data):
        (tmp_path / "input").write_bytes(data)
        return tmp_path / "input"

    return write
