"""moto's S3 on loopback, behind a gate that can refuse a request or lose its reply."""

import logging
import threading
from contextlib import contextmanager

from moto.moto_server.werkzeug_app import DomainDispatcherApplication, create_backend_app
from werkzeug.serving import make_server
from werkzeug.wrappers import Request, Response

_DENIED = "<Error><Code>AccessDenied</Code><Message>Access Denied</Message></Error>"


def operation(request):
    """Such as "PUT", "COPY", "COPY part" or "POST uploads"."""
    method = "COPY" if "x-amz-copy-source" in request.headers else request.method
    kinds = {"partNumber": "part", "uploads": "uploads", "uploadId": "upload"}
    return next((f"{method} {kind}" for key, kind in kinds.items() if key in request.args), method)


class Gate:
    """`fault(request)` gives "refuse", "lose" (it is carried out, and then reported as refused) or None."""

    def __init__(self):
        self._store = DomainDispatcherApplication(create_backend_app)
        self.fault = lambda request: None

    def __call__(self, environ, start_response):
        request = Request(environ, shallow=True)
        fault = self.fault(request)
        if fault is None:
            return self._store(environ, start_response)
        if fault == "lose":
            list(self._store(environ, lambda *_: None))
        else:
            Request(environ).get_data()
        return Response(_DENIED, 403, mimetype="application/xml")(environ, start_response)


@contextmanager
def serving_s3():
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    gate = Gate()
    server = make_server("127.0.0.1", 0, gate, threaded=True)
    gate.url = f"http://127.0.0.1:{server.server_port}"
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    try:
        yield gate
    finally:
        server.shutdown()
