"""URLs of a web server on loopback."""

import base64
import datetime
import io
import ipaddress
import itertools
import os
import signal
import socket
import socketserver
import ssl
import subprocess
import sys
import threading
import time
import zipfile
from contextlib import ExitStack
from email.utils import formatdate

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from oracles import assert_holds, assert_same
from web_server import Handler, serving

import tensorsmith as ts
from tensorsmith.streaming.executor import Executor

STATE = {f"layers.{n}.weight": torch.randn(700, 1000) for n in range(4)} | {"bias": torch.randn(5)}


@pytest.fixture
def server(tmp_path, waits):
    ts.save(STATE, tmp_path / "www" / "model.safetensors")
    with serving(tmp_path / "www") as server:
        yield server


def test_listing_and_taking_one_tensor_fetch_little(server):
    with ts.open(f"{server.url}/model.safetensors") as checkpoint:
        assert (list(checkpoint), len(server.requests)) == (list(STATE), 2)
        assert_same(checkpoint["layers.2.weight"], STATE["layers.2.weight"])
        assert sum(server.sent) < STATE["layers.2.weight"].nbytes + 2**18
        assert_same(checkpoint["layers.1.weight"][::20, 5:9].T, STATE["layers.1.weight"][::20, 5:9].T)


@pytest.mark.parametrize(("step", "expected"), [(lambda tensor: tensor, 22), (lambda tensor: tensor * 2, 10)])
def test_requests_run_at_once_and_fewer_for_computed_tensors(server, step, expected):
    ts.generate(server.folder / "many.safetensors", [f"w{n}=1024x1024" for n in range(24)], dtype="float32")
    threads, all_started = set(), threading.Event()

    def work(item, start, stop):
        threads.add(threading.current_thread())
        if len(threads) >= expected:
            all_started.set()
        assert all_started.wait(20)

    with ts.open(f"{server.url}/many.safetensors") as model:
        Executor().run([(step(tensor),) for tensor in model.values()], work)
    assert len(threads) == expected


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
        ({"intercept": lambda it: it.send_range("model.safetensors", sent=lambda n: n == 1)}, "cut short"),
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


def test_odd_urls_give_one_message_and_keep_secrets(server, cli):
    with_password = server.url.replace("//", "//me:my secret€@") + "/nothing?key=secret"
    for arguments in ([with_password], ["a.pt", with_password], ["http://me:secret@[127.0.0.1/x"]):
        outcome = cli("inspect", *arguments)
        assert outcome.is_error("127.0.0.1")
        assert "secret" not in outcome.err


def every_third(fault):
    turns = itertools.cycle([False, True, False])
    return lambda handler: next(turns) and fault(handler)


def hang_up(handler):
    handler.close_connection = True
    return True


FAULTS = {
    "no reply": hang_up,
    "half a body": lambda it: it.send_range("model.safetensors", sent=lambda length: length // 2),
    "no body": lambda it: it.send_range("model.safetensors", sent=lambda _: 0),
    "a shorter range": lambda it: it.send_range("model.safetensors", longest=1000),
    **{str(status): lambda it, status=status: it.start(status) for status in (408, 429, 500, 502, 503, 504)},
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_job_outlasts_passing_faults(server, tmp_path, fault):
    server.intercept = every_third(FAULTS[fault])
    ts.convert(f"{server.url}/model.safetensors", out := tmp_path / "out.safetensors", threads=1)
    assert out.read_bytes() == (server.folder / "model.safetensors").read_bytes()
    assert sum(server.sent) < 1.05 * out.stat().st_size  # what arrived is not fetched again


def test_a_reply_is_never_continued_from_another_version(server):
    checkpoint = ts.open(f"{server.url}/model.safetensors")

    def break_off_and_rewrite(handler):
        server.intercept = lambda _: False
        handler.send_range("model.safetensors", sent=lambda length: length // 2)
        os.utime(server.folder / "model.safetensors", (0, 0))
        return True

    server.intercept = break_off_and_rewrite
    with pytest.raises(ts.TensorsmithError, match="changed while"):
        checkpoint["layers.3.weight"][:200].tobytes()


def test_a_job_outlasts_a_server_s_restart_but_a_stranger_gets_little_time(tmp_path, waits):
    ts.save(STATE, tmp_path / "a.safetensors")
    with serving(tmp_path) as server:
        server.intercept = lambda it: hang_up(it) and it.send_range("a.safetensors") and hang_up(it)
        checkpoint = ts.open(f"{server.url}/a.safetensors")
    with pytest.raises(ts.TensorsmithError, match="refuses the connection"):
        ts.open(f"{server.url}/a.safetensors")
    assert sum(waits) < 3
    with ExitStack() as stack:
        waits.then = lambda: sum(waits) > 30 and stack.enter_context(serving(tmp_path, port=server.server_port))
        assert_same(checkpoint["layers.3.weight"][:100], STATE["layers.3.weight"][:100])


@pytest.mark.parametrize(
    ("headers", "least"),
    [
        (lambda: {"Retry-After": 40}, 40),
        (lambda: {"Retry-After": formatdate(time.time() + 50, usegmt=True)}, 45),
        (lambda: {"RateLimit": '"resolvers";r=0;t=55'}, 55),
    ],
)
def test_the_wait_that_a_server_asks_for_is_kept(server, waits, headers, least):
    server.intercept = lambda it: not waits and it.start(429, 0, headers())
    with pytest.warns(UserWarning, match="limits our requests"):
        assert len(ts.open(f"{server.url}/model.safetensors")) == len(STATE)
    assert least <= sum(waits) <= least + 5


def test_a_wait_of_hours_is_an_error(server, waits):
    server.intercept = lambda it: it.start(503, 0, {"Retry-After": 7200})
    with pytest.raises(ts.TensorsmithError, match="120 minutes"):
        ts.open(f"{server.url}/model.safetensors")
    assert not waits


def test_ctrl_c_ends_every_thread_s_wait(server, tmp_path):
    server.intercept = lambda it: len(server.requests) > 3 and it.start(429, 0, {"Retry-After": 300})
    command = [sys.executable, "-m", "tensorsmith", "convert", f"{server.url}/model.safetensors", "out.safetensors"]
    restore = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731 - a background job ignores it
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True, preexec_fn=restore) as process:
        assert process.stderr.readline().startswith("warning: 127.0.0.1 limits our requests")
        process.send_signal(signal.SIGINT)
        try:
            assert process.wait(30) == 130
        finally:
            process.kill()
    assert os.listdir(tmp_path) == ["www"]


@pytest.mark.parametrize("absence", ["403", "page", "page in ranges"])
def test_a_refusal_counts_as_absence_only_while_probing(server, tmp_path, absence):
    server.status_of_absence = 403
    if absence == "page":
        page = {"Content-Type": "text/html"}
        server.intercept = lambda it: not (server.folder / it.path[1:]).is_file() and it.start(200, 0, page)
    if absence == "page in ranges":
        page = {"Content-Type": "text/html", "Content-Range": "bytes 0-0/99"}
        server.intercept = lambda it: (
            not (server.folder / it.path[1:]).is_file() and it.start(206, 1, page) and it.wfile.write(b"<")
        )
    assert [path.name for path in ts.convert(f"{server.url}/", f"{tmp_path}/out/").files] == ["model.safetensors"]
    (server.folder / "a.index.json").write_text('{"weight_map": {"w": "shard.bin"}}')
    for name in ("other.pt", "other/", "a.index.json"):
        with pytest.raises(ts.TensorsmithError, match=absence.split()[0]):
            ts.open(f"{server.url}/{name}")


def test_an_outage_ends_verify_and_is_no_fault_of_the_model(server, waits):
    server.intercept = lambda it: it.headers["Range"].split("=")[1][0] != "0" and it.start(503)
    for name in ("model.safetensors", ""):
        with pytest.raises(ts.TensorsmithError, match="503"):
            ts.verify(f"{server.url}/{name}", threads=1)
    assert sum(waits) < 2 * 61


SIGNED = [
    "/o/run%2Fmodel.safetensors?alt=media&token=a%2Fb",
    "/step=5/it%27s/it's/%7e~/model.safetensors?X-Signature=ab%2b%3D==&n=%27a%27&l=[1]|2",
    "//a/./b;c/model.safetensors?q=100%",
]


@pytest.mark.parametrize("target", SIGNED)
@pytest.mark.parametrize("is_redirected", [False, True])
def test_a_link_is_sent_byte_for_byte(server, target, is_redirected):
    def answer(handler):
        if handler.path == "/short":
            return handler.start(307, 0, {"Location": server.url + target})
        is_intact = handler.requestline.split()[1] == target
        return handler.send_range("model.safetensors") if is_intact else handler.start(403)

    server.intercept = answer
    assert_holds(server.url + ("/short" if is_redirected else target), STATE)
    assert server.requests.count("/short") == is_redirected


def test_a_neighbour_s_link_keeps_the_spelling_of_the_folder(server):
    ts.save(STATE, server.folder / "o/it's ü", max_shard_size="6MB")
    assert_holds(f"{server.url}/o%2Fit's ü%2Fmodel.safetensors.index.json?k=%3d", STATE)
    assert "/o%2Fit's%20%C3%BC%2Fmodel-00001-of-00002.safetensors?k=%3d" in [target for target, _, _ in server.seen]


@pytest.mark.parametrize("location", ["/loop", "file:///etc/hostname", "http://[", "http://127.0.0.1:x/"])
def test_a_redirect_that_leads_nowhere(server, location):
    server.intercept = lambda it: it.start(302, 0, {"Location": location})
    with pytest.raises(ts.TensorsmithError, match="redirects"):
        ts.open(f"{server.url}/a.pt")


def test_links_that_work_only_once(server):
    unused, numbers = set(), itertools.count()

    def answer(handler):
        if handler.path == "/a":
            unused.add(link := f"/model.safetensors?{next(numbers)}")
            return handler.start(302, 0, {"Location": link})
        if handler.path not in unused:
            return handler.start(410)
        return unused.discard(handler.path)

    server.intercept = answer
    assert_holds(f"{server.url}/a", STATE)


@pytest.mark.parametrize("login", ["url", "netrc"])
def test_a_login_and_its_cookie_stay_with_their_site(server, tmp_path, monkeypatch, login):
    (tmp_path / "netrc").write_text("machine 127.0.0.1 login me password p@ss")
    monkeypatch.setenv("NETRC", str(tmp_path / ("netrc" if login == "netrc" else "none")))
    elsewhere = server.url.replace("127.0.0.1", "localhost")
    steps = {"/a": {"Location": "/b", "Set-Cookie": "pass=1"}, "/b": {"Location": f"{elsewhere}/model.safetensors"}}
    server.intercept = lambda it: it.path in steps and it.start(302, 0, steps[it.path])
    ts.open(f"{server.url}/a".replace("//", "//me:p%40ss@" if login == "url" else "//"))
    basic = f"Basic {base64.b64encode(b'me:p@ss').decode()}"
    sent = [(headers["Authorization"], headers["Cookie"]) for _, headers, _ in server.seen]
    assert sent == [(basic, None), (basic, "pass=1"), (None, None), (None, None)]


@pytest.mark.parametrize("variable", ["http_proxy", "all_proxy"])
def test_a_proxy_is_used(server, cli, variable):
    """The server stands in for the proxy, and the site is a closed port."""
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}/model.safetensors?s=%2f"
        environment = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
        environment[variable] = server.url
        if variable == "all_proxy":
            server.RequestHandlerClass, environment[variable] = Socks, server.url.replace("http", "socks5")
        assert cli("inspect", url, env=environment).status == 0
    assert server.seen[0][0] == (url if variable == "http_proxy" else "/model.safetensors?s=%2f")


class Socks(socketserver.StreamRequestHandler):
    """SOCKS 5 without a login. It serves the requests itself, wherever they were meant to go."""

    def handle(self):
        self.rfile.read(self.rfile.read(2)[1])
        self.wfile.write(b"\5\0")
        self.rfile.read(10)
        self.wfile.write(b"\5\0\0\1" + bytes(6))
        Handler(self.connection, self.client_address, self.server)


def test_https_checks_the_certificate(server, cli, tmp_path):
    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=test")
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(1)
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
        .add_extension(x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))]), False)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    (tmp_path / "both.pem").write_bytes(certificate.public_bytes(pem) + secret)
    (tls := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(tmp_path / "both.pem")
    with serving(server.folder, tls=tls) as secure:
        url = f"{secure.url.replace('http', 'https')}/model.safetensors?s=%2f"
        assert cli("convert", url, "a.safetensors").is_error("not trusted", "SSL_CERT_FILE")
        assert cli("convert", url, "a.safetensors", env=os.environ | {"SSL_CERT_FILE": "both.pem"}).status == 0
    assert_holds(tmp_path / "a.safetensors", STATE)
    assert secure.seen[0][0].endswith("?s=%2f")


def test_a_forked_child_has_connections_of_its_own(server, in_a_fork):
    checkpoint = ts.open(f"{server.url}/model.safetensors")
    parent_s = {client for _, _, client in server.seen}
    server.seen.clear()
    assert in_a_fork(lambda: checkpoint["layers.2.weight"].tobytes()) == STATE["layers.2.weight"].numpy().tobytes()
    assert parent_s.isdisjoint(client for _, _, client in server.seen)
    assert_same(checkpoint["layers.1.weight"], STATE["layers.1.weight"])


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("ending", ["/.metadata", "/", ""])
def test_a_distributed_checkpoint_is_never_taken_from_the_folder_above(server, ending):
    dcp.save({"w": torch.zeros(4)}, checkpoint_id=server.folder / "run")
    dcp.save({"w": torch.ones(4)}, checkpoint_id=server.folder / "run/step")
    assert_holds(f"{server.url}/run/step{ending}", {"w": torch.ones(4)})


def deflated(folder, kind):
    """Half of each value's bits are zero, and the last array is nearly all zeros."""
    random = np.random.default_rng(0)
    sizes = {"one member": [6_000_000], "many": [400_000] * 30, "views": [6_000_000], "column-major": [(4000, 3000)]}[
        kind
    ]
    arrays = {f"a{n}": random.integers(2**16, size=size, dtype=np.int32).T for n, size in enumerate(sizes)}
    arrays["sparse"] = np.zeros(6_000_000, np.int32)
    arrays["sparse"][::100] = random.integers(2**30, size=60_000)
    if kind != "views":
        np.savez_compressed(folder / "a.npz", **arrays)
        return folder / "a.npz", arrays
    views = {f"v{n}": part for n, part in enumerate(torch.from_numpy(arrays["a0"]).split(100_000))}
    torch.save(views, plain := io.BytesIO())
    with (
        zipfile.ZipFile(plain) as old,
        zipfile.ZipFile(folder / "a.pt", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as new,
    ):
        for name in old.namelist():
            new.writestr(name, old.read(name))
    return folder / "a.pt", views


@pytest.mark.parametrize("kind", ["one member", "many", "views", "column-major"])
def test_a_deflated_member_is_fetched_once(server, tmp_path, kind):
    file, arrays = deflated(server.folder, kind)
    ts.convert(f"{server.url}/{file.name}", tmp_path / "out.safetensors")
    headers = 2 * 2**17 * (len(zipfile.ZipFile(file).namelist()) + 1)  # a page for each, perhaps twice
    assert sum(server.sent) < file.stat().st_size + headers
    assert_holds(tmp_path / "out.safetensors", arrays)
