"""urllib3's connections, set up as the environment says, and sending each URL byte for byte.

urllib3 rewrites a URL's escapes, which breaks a signature that covers them. So it is handed the URL with
everything escaped once more, and the connection undoes that.
"""

from __future__ import annotations

import os
import ssl
from functools import cache, lru_cache
from typing import Any
from urllib.parse import quote, unquote, urlsplit
from urllib.request import getproxies, proxy_bypass

import urllib3
from urllib3.connection import HTTPConnection

# Idle connections hold descriptors, of which a process may have only 256.
_KEPT_HOSTS = 4
_KEPT_CONNECTIONS = 24  # to each


class _Verbatim(HTTPConnection):
    def putrequest(self, method: str, url: str, *others: Any, **options: Any) -> None:
        super().putrequest(method, unquote(url), *others, **options)


def _verbatim(pool: Any) -> type:
    """Of a kind of pool: plain or TLS, direct or through SOCKS."""
    connection = type(pool.ConnectionCls.__name__, (_Verbatim, pool.ConnectionCls), {})
    return type(pool.__name__, (pool,), {"ConnectionCls": connection})


def basic_credentials(url: str) -> str | None:
    """The URL's user and password, with a colon between them."""
    parts = urlsplit(url)
    return None if parts.username is None else unquote(f"{parts.username}:{parts.password or ''}")


@lru_cache
def _proxy_for(scheme: str, host: str) -> str | None:
    proxies = getproxies()
    return None if proxy_bypass(host) else proxies.get(scheme) or proxies.get("all")


@cache
def _manager(process: int, scheme: str, proxy: str | None) -> urllib3.PoolManager:
    """One for each process, since a forked child that used its parent's sockets would get its parent's replies."""
    options: dict[str, Any] = {"num_pools": _KEPT_HOSTS, "maxsize": _KEPT_CONNECTIONS, "retries": False}
    if scheme == "https":
        options["ssl_context"] = ssl.create_default_context()  # or each connection would load the certificates
    if proxy is None:
        manager = urllib3.PoolManager(**options)
    elif proxy.startswith("socks"):
        from urllib3.contrib.socks import SOCKSProxyManager

        manager = SOCKSProxyManager(proxy.replace("socks://", "socks5://"), **options)
    else:
        proxy = proxy if "://" in proxy else f"http://{proxy}"
        login = urllib3.make_headers(proxy_basic_auth=basic_credentials(proxy))
        manager = urllib3.ProxyManager(proxy, proxy_headers=login, **options)
    manager.pool_classes_by_scheme = {name: _verbatim(pool) for name, pool in manager.pool_classes_by_scheme.items()}
    return manager


def send(url: str, headers: dict[str, str], timeout: float) -> urllib3.BaseHTTPResponse:
    """One GET, whose body is still to be read. The URL has only printable ASCII."""
    parts = urlsplit(url)
    host = parts.netloc.rpartition("@")[2]
    target = (parts.path or "/") + (f"?{parts.query}" if parts.query else "")
    return _manager(os.getpid(), parts.scheme, _proxy_for(parts.scheme, host)).urlopen(
        "GET",
        f"{parts.scheme}://{host}{quote(target).replace('.', '%2E')}",  # it would drop a dot segment too
        headers=headers,
        timeout=timeout,
        redirect=False,
        preload_content=False,
        decode_content=False,
    )
