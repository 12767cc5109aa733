"""The HTTP requests that `Storage` makes. They run on one background event loop in each process."""

import asyncio
import os
import ssl
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from contextlib import suppress
from functools import cache
from typing import IO, Any, TypeVar

T = TypeVar("T")


class HttpError(Exception):
    """The server answered with an error status."""

    def __init__(self, response: Any) -> None:
        from urllib3 import Retry
        from urllib3.exceptions import InvalidHeader

        super().__init__(f"HTTP {response.status} {response.reason}")
        self.status: int = response.status
        self.retry_after_seconds = 0.0
        with suppress(InvalidHeader):
            self.retry_after_seconds = Retry().parse_retry_after(response.headers.get("Retry-After", "0"))


class RangesNotSupported(Exception):
    """The server answered a range request with the whole file."""


class HttpFile:
    """An HTTP URL to read from, with the credentials and proxy from `~/.netrc` and the environment variables."""

    def __init__(self, url: str) -> None:
        # Use `requests` to look up the credentials and proxy once. aiohttp would repeat that lookup for every request.
        import requests
        from yarl import URL

        prepared: Any = requests.Session().prepare_request(requests.Request("GET", url))
        self._url = URL(prepared.url, encoded=True).with_user(None)
        self._proxy = requests.utils.select_proxy(prepared.url, requests.utils.get_environ_proxies(prepared.url))
        self._headers = {"Accept-Encoding": "identity"}
        if "Authorization" in prepared.headers:
            self._headers["Authorization"] = prepared.headers["Authorization"]

    async def read_range(self, start: int, length: int, timeout: float) -> bytes:
        """Return `length` bytes from `start` on, or fewer if the file ends first."""
        async with self._get(f"{start}-{start + length - 1}", timeout) as response:
            if not _has_content(response):
                return b""
            if response.status != 206:
                raise RangesNotSupported("the server gives no ranges, so the whole set must fit the cache")
            return await response.read()

    async def download(self, target: IO[bytes], limit: float, timeout: float, cancel: threading.Event) -> None:
        """Append the rest of the file to `target`, and stop early once `target` is longer than `limit`."""
        start = target.tell()
        async with self._get(f"{start}-" if start else None, timeout) as response:
            if not _has_content(response):
                return
            to_skip = 0 if response.status == 206 else start  # A server may ignore the range and send everything.
            async for block in response.content.iter_any():
                if cancel.is_set() or target.tell() > limit:
                    return
                target.write(block[to_skip:])
                target.flush()
                to_skip = max(0, to_skip - len(block))

    def _get(self, byte_range: str | None, timeout: float) -> Any:
        """Start a GET request. `timeout` limits the seconds without any data arriving, and not the total time."""
        import aiohttp

        return _session(asyncio.get_running_loop()).get(
            self._url,
            headers=self._headers | {"Range": f"bytes={byte_range}"} if byte_range else self._headers,
            proxy=self._proxy,
            timeout=aiohttp.ClientTimeout(sock_connect=timeout, sock_read=timeout),
        )


def _has_content(response: Any) -> bool:
    """Return False if the range starts after the end of the file, and raise for any other error status."""
    if response.status >= 400 and response.status != 416:
        raise HttpError(response)
    return response.ok


def run_in_background(coroutine: Coroutine[Any, Any, T]) -> Future[T]:
    return asyncio.run_coroutine_threadsafe(coroutine, _event_loop(os.getpid()))


@cache
def _event_loop(process_id: int) -> asyncio.AbstractEventLoop:
    """Return this process's background event loop. It is cached by process id, so a forked worker gets a new loop.

    The worker must not close the loop that it inherited, because its parent still uses that loop's sockets.
    """
    loop = asyncio.new_event_loop()
    # Silence the loop's own error log. Callers get errors through their futures, and the log would only complain about
    # the unclosed session at exit.
    loop.set_exception_handler(lambda *_: None)
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


@cache
def _session(loop: asyncio.AbstractEventLoop) -> Any:
    import aiohttp
    import certifi

    variables = ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "AWS_CA_BUNDLE")
    bundle = next(filter(None, map(os.environ.get, variables)), certifi.where())
    if os.path.isdir(bundle):  # noqa: PTH112
        context = ssl.create_default_context(capath=bundle)
    else:
        context = ssl.create_default_context(cafile=bundle)
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, ssl=context), cookie_jar=aiohttp.DummyCookieJar()
    )
