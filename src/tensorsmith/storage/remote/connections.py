"""urllib3's connections, set up as the environment says, and sending each URL byte for byte.

urllib3 rewrites a URL's escapes, which breaks a signature that covers them. So it is handed the URL with
everything escaped once more, and the connection undoes that.
"""

from __future__ import annotations

import os
import ssl
from functools import cache
from typing import Any
from urllib.parse import quote, unquote, urlsplit
from urllib.request import getproxies, proxy_bypass

import urllib3
from urllib3.connection import HTTPConnection, HTTPSConnection

_KEPT_CONNECTIONS = 64  # to one host


class _Verbatim(HTTPConnection):
    def putrequest(self, method: str, url: str, *others: Any, **options: Any) -> None:
        super().putrequest(method, unquote(url), *others, **options)


class _SecureVerbatim(_Verbatim, HTTPSConnection):
    pass


class _Pool(urllib3.HTTPConnectionPool):
    ConnectionCls = _Verbatim


class _SecurePool(urllib3.HTTPSConnectionPool):
    ConnectionCls = _SecureVerbatim


def basic_credentials(url: str) -> str | None:
    """ "user:password", if the URL has them."""
    parts = urlsplit(url)
    return None if parts.username is None else unquote(f"{parts.username}:{parts.password or ''}")


@cache
def _manager(process: int, scheme: str, host: str) -> urllib3.PoolManager:
    """One for each process, since a forked child that used its parent's sockets would get its parent's replies."""
    options: dict[str, Any] = {"maxsize": _KEPT_CONNECTIONS, "retries": False}
    if scheme == "https":
        options["ssl_context"] = ssl.create_default_context()  # or each connection would load the certificates
    proxies = getproxies()
    proxy = proxies.get(scheme) or proxies.get("all")
    if proxy is None or proxy_bypass(host):
        manager = urllib3.PoolManager(**options)
    else:
        proxy = proxy if "://" in proxy else f"http://{proxy}"
        login = urllib3.make_headers(proxy_basic_auth=basic_credentials(proxy))
        manager = urllib3.ProxyManager(proxy, proxy_headers=login, **options)
    manager.pool_classes_by_scheme = {"http": _Pool, "https": _SecurePool}
    return manager


def send(url: str, headers: dict[str, str], timeout: float) -> urllib3.BaseHTTPResponse:
    """One GET, whose body is still to be read. The URL has only printable ASCII."""
    parts = urlsplit(url)
    host = parts.netloc.rpartition("@")[2]
    target = (parts.path or "/") + (f"?{parts.query}" if parts.query else "")
    return _manager(os.getpid(), parts.scheme, host).urlopen(
        "GET",
        f"{parts.scheme}://{host}{quote(target).replace('.', '%2E')}",  # it would drop a dot segment too
        headers=headers,
        timeout=timeout,
        redirect=False,
        preload_content=False,
        decode_content=False,
    )
