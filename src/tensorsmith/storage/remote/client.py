"""The HTTP client of the web and of the Hub: redirects, credentials, and retries that outlast an outage."""

from __future__ import annotations

import re
import string
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from http.cookiejar import CookieJar
from typing import Any, NamedTuple, TypeVar
from urllib.parse import quote, urljoin, urlsplit
from urllib.request import Request

import urllib3
from urllib3 import BaseHTTPResponse as Reply

from tensorsmith import __version__
from tensorsmith.base import limits
from tensorsmith.base.units import KIB
from tensorsmith.errors import StorageError, UnreachableError
from tensorsmith.storage import waiting
from tensorsmith.storage.remote import connections

Result = TypeVar("Result")

_PAUSES = (0.1, 0.5, 2, 4, 8, 16, 30)  # seconds before each retry
_RETRIES_BEFORE_FIRST_REPLY = 3  # a server that has never answered may just be mistyped
_LONGEST_WAIT = 600  # seconds that a server may ask for; the Hub counts requests in windows of 300
_WAIT_WORTH_SAYING = 10
_MOST_REDIRECTS = 10
PIECE_BYTES = 256 * KIB
TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504, *range(520, 525))  # the last are Cloudflare's
_DEFAULT_PORTS = {"http": 80, "https": 443}
_RATE_LIMIT_RESET = re.compile(r"\br=0\s*;\s*t=(\d+)")


class RequestError(Exception):
    """Its text is a cause that quotes no URL, since one may hold a signature."""

    kind = StorageError  # of the error that a store makes of it

    def __init__(self, cause: str, reply: Reply | None = None) -> None:
        super().__init__(cause)
        self.status = reply.status if reply else None
        self.headers: Mapping[str, str] = reply.headers if reply else {}


class TransientError(RequestError):
    """Trying again may help."""

    kind = UnreachableError


def sendable(url: str, encoding: str = "utf-8") -> str:
    """Escape only what no request can carry: spaces, controls and what isn't ASCII."""
    return quote(url, safe=string.punctuation, encoding=encoding, errors="surrogateescape")


def _origin(url: str) -> tuple[str, str | None, int | None]:
    parts = urlsplit(url)
    return parts.scheme, parts.hostname, parts.port or _DEFAULT_PORTS.get(parts.scheme)


def is_address(url: str) -> bool:
    try:
        scheme, host, _ = _origin(url)
    except ValueError:
        return False
    return scheme in _DEFAULT_PORTS and bool(host)


def _seconds_asked_for(headers: Mapping[str, str]) -> float:
    """By Retry-After, or by the RateLimit header that the Hub sends instead."""
    if reset := _RATE_LIMIT_RESET.search(headers.get("RateLimit", "")):
        return int(reset[1]) + 1  # it is rounded down
    with suppress(urllib3.exceptions.InvalidHeader):
        return urllib3.Retry().parse_retry_after(headers.get("Retry-After", "0"))
    return 0


def _without_reply(url: str, error: Exception) -> RequestError:
    host, failures = urlsplit(url).hostname, urllib3.exceptions
    if isinstance(error, failures.SSLError) and (reason := getattr(error.args[0], "verify_message", None)):
        return RequestError(f"the certificate of {host} is not trusted: {reason}. SSL_CERT_FILE names others to trust")
    if isinstance(error, failures.ProxySchemeUnknown | failures.LocationValueError):
        return RequestError(f"the address of {host}, or of the proxy that the environment names, is not valid")
    if isinstance(error, failures.NameResolutionError):
        return TransientError(f"the host {host} is not found")
    if isinstance(error, failures.NewConnectionError):
        return TransientError(f"{host} refuses the connection, or can't be reached")
    if isinstance(error, failures.TimeoutError):
        return TransientError(f"{host} doesn't answer in time")
    if isinstance(error, failures.ProxyError):
        return TransientError(f"the proxy doesn't connect to {host}")
    return TransientError(f"the connection to {host} broke ({type(error).__name__})")


def _release(reply: Reply) -> None:
    """Keep the connection if little of the body is left, and otherwise hang up."""
    if reply.length_remaining is not None and reply.length_remaining <= PIECE_BYTES:
        reply.drain_conn()
    else:
        reply.close()
    reply.release_conn()


def require_success(reply: Reply) -> None:
    if reply.status >= 300:
        kind = TransientError if reply.status in TRANSIENT_STATUSES else RequestError
        raise kind(f"the server answers {reply.status} {reply.reason or ''}".strip(), reply)


class _FinalReply(NamedTuple):
    reply: Reply
    url: str
    redirects: int


class Client:
    """For one site. `authorization` gives that header, which goes to the site itself and to nowhere that it leads."""

    def __init__(self, site: str, authorization: Callable[[], str | None], timeout: float) -> None:
        """`timeout` is in seconds of silence."""
        self._origin = _origin(site)
        self._authorization = authorization
        self._timeout = timeout
        self._cookies = CookieJar()
        self._has_answered = False

    def retrying(self, attempt: Callable[[], Result]) -> Result:
        for retries, pause in enumerate(_PAUSES):
            try:
                return attempt()
            except TransientError as error:
                if retries >= _RETRIES_BEFORE_FIRST_REPLY and not self._has_answered:
                    raise
                asked = _seconds_asked_for(error.headers)
                if asked > _LONGEST_WAIT:
                    raise TransientError(f"{error}, and asks for a wait of {asked / 60:,.0f} minutes") from None
                if asked > _WAIT_WORTH_SAYING:
                    warnings.warn(f"{self._origin[1]} limits our requests, so the job waits for it", stacklevel=1)
            waiting.wait(max(pause, asked))
        return attempt()

    def _send(self, url: str, headers: Mapping[str, str]) -> Reply:
        request = Request(url, headers={"User-Agent": f"tensorsmith/{__version__}", **headers})
        self._cookies.add_cookie_header(request)
        if _origin(url) == self._origin and (authorization := self._authorization()):
            request.add_header("Authorization", authorization)
        try:
            reply = connections.send(url, dict(request.header_items()), self._timeout)
        except urllib3.exceptions.HTTPError as error:
            raise _without_reply(url, error) from None
        except ValueError:  # whose text would quote the header
            raise RequestError("the token or the login has a character that a request can't carry") from None
        self._has_answered = True
        with_headers: Any = reply  # all that the jar asks of a response
        self._cookies.extract_cookies(with_headers, request)
        return reply

    def _follow_redirects(self, url: str, headers: Mapping[str, str]) -> _FinalReply:
        for redirects in range(_MOST_REDIRECTS + 1):
            reply = self._send(url, headers)
            if not reply.get_redirect_location():
                return _FinalReply(reply, url, redirects)
            url = _redirected(url, reply)
        raise RequestError(f"the server redirects more than {_MOST_REDIRECTS} times")

    @contextmanager
    def get(self, url: str, headers: Mapping[str, str]) -> Iterator[_FinalReply]:
        """The reply that the redirects end at, whatever its status."""
        final = self._follow_redirects(url, headers)
        try:
            yield final
        except KeyboardInterrupt:
            final.reply.close()
            raise
        finally:
            _release(final.reply)

    def resolve(self, url: str, redirects: int) -> str:
        """Where so many redirects lead. No range is named, since a server may sign its link for that range alone."""
        for _ in range(redirects):
            reply = self._send(url, {})
            if not reply.get_redirect_location():
                _release(reply)
                require_success(reply)
                break
            url = _redirected(url, reply)
        return url

    def load(self, url: str) -> bytes:
        """A small document, whole."""

        def attempt() -> bytes:
            content = bytearray()
            with self.get(url, {}) as (reply, _, _):
                require_success(reply)
                try:
                    for piece in reply.stream(PIECE_BYTES):
                        content += piece
                        limits.HEADER_BYTES.check(len(content), self._origin[1])
                except urllib3.exceptions.HTTPError:
                    raise TransientError("the server's reply was cut short") from None
            return bytes(content)

        return self.retrying(attempt)


def _redirected(url: str, reply: Reply) -> str:
    _release(reply)
    with suppress(ValueError):
        target = urljoin(url, sendable(reply.headers["Location"], "latin-1"))  # which gives the header's own bytes
        if is_address(target):
            return target
    raise RequestError("the server redirects to something that is no web address")
