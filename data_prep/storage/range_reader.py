"""Reading single images out of a store's tars, many at a time.

Each read is first tried as a bare HTTP request, which costs a fraction of the CPU time of `Store.read_range`. Only
bytes with the right checksum count. Whatever else happens is left to the `Store`, which retries and explains.
"""

import asyncio
import os
import ssl
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextlib import suppress
from functools import cache, cached_property
from typing import Any, NamedTuple

import xxhash

from longtail.common.errors import UserError, require_extra
from longtail.data_prep.storage.remote import Store

READS_AT_ONCE = 128  # for each process
ATTEMPTS_AT_DAMAGED_BYTES = 3  # they may have been damaged on the way
BARE_ATTEMPTS, BARE_SILENCE_SECONDS = 2, 10
FAILURES_BEFORE_A_REST, REST_SECONDS = 2 * READS_AT_ONCE, 60  # in a row; bare requests are then left out for a while


class Place(NamedTuple):
    """Where an image lies."""

    tar: str
    offset: int
    length: int
    checksum: int

    def matches(self, data: bytes) -> bool:
        return xxhash.xxh3_64_intdigest(data) == self.checksum


class _Connections:
    """An event loop on a thread of its own, with the HTTP connections that it keeps open."""

    def __init__(self) -> None:
        self.loop, self.turns = asyncio.new_event_loop(), asyncio.Semaphore(READS_AT_ONCE)
        self.loop.set_exception_handler(lambda *_: None)  # it is never closed, and would say so at exit
        threading.Thread(target=self.loop.run_forever, daemon=True).start()

    @cached_property
    def session(self) -> Any:
        import aiohttp
        import certifi

        bundle = os.environ.get("REQUESTS_CA_BUNDLE") or os.environ.get("AWS_CA_BUNDLE") or certifi.where()
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, ssl=ssl.create_default_context(cafile=bundle)),
            timeout=aiohttp.ClientTimeout(sock_connect=BARE_SILENCE_SECONDS, sock_read=BARE_SILENCE_SECONDS),
            cookie_jar=aiohttp.DummyCookieJar(),
        )


@cache
def _connections_of(process: int) -> _Connections:
    """A forked loader worker makes its own. Its parent's stay in the cache, since closing them would break those."""
    return _Connections()


class RangeReader:
    def __init__(self, store: Store) -> None:
        self.store = store
        self._requests: dict[str, dict[str, Any]] = {}
        self._failures, self._resting_until = 0, 0.0
        if store.speaks_http:
            require_extra("aiohttp", "remote")

    def start(self, places: Iterable[Place]) -> Future[dict[Place, bytes]]:
        """Returns at once. The result raises a `UserError` if the store fails for good, or an image is damaged."""
        connections = _connections_of(os.getpid())
        return asyncio.run_coroutine_threadsafe(self._read_all(list(places), connections), connections.loop)

    async def _read_all(self, places: list[Place], connections: _Connections) -> dict[Place, bytes]:
        ended = threading.Event()
        try:
            images = await asyncio.gather(*(self._read(place, connections, ended) for place in places))
        finally:
            ended.set()
        return dict(zip(places, images, strict=True))

    async def _read(self, place: Place, connections: _Connections, ended: threading.Event) -> bytes:
        async with connections.turns:
            if self.store.speaks_http and time.monotonic() >= self._resting_until:
                if data := await self._bare(place, connections):
                    self._failures = 0
                    return data
                self._failures += 1
                if self._failures % FAILURES_BEFORE_A_REST == 0:
                    self._resting_until = time.monotonic() + REST_SECONDS
            return await _in_a_thread(lambda: self._through_store(place, ended))

    def _through_store(self, place: Place, ended: threading.Event) -> bytes:
        for _ in range(ATTEMPTS_AT_DAMAGED_BYTES):
            if place.matches(
                data := self.store.read_range(place.tar, place.offset, place.offset + place.length, ended)
            ):
                return data
        raise UserError(
            f"{place.tar} in {self.store.shown} is damaged, or has changed since this command began: "
            f"the image at byte {place.offset:,} does not match its checksum."
        )

    async def _bare(self, place: Place, connections: _Connections) -> bytes | None:
        for _ in range(BARE_ATTEMPTS):
            with suppress(Exception):
                request = self._requests.get(place.tar) or self._prepared(place.tar)
                headers = request["headers"] | {"Range": f"bytes={place.offset}-{place.offset + place.length - 1}"}
                async with connections.session.get(**request | {"headers": headers}) as answer:
                    if answer.status != 206 or answer.content_length != place.length:
                        self._requests.pop(place.tar, None)  # its signature may have expired
                        return None
                    if place.matches(data := await answer.read()):
                        return data
        return None

    def _prepared(self, tar: str) -> dict[str, Any]:
        """The URL, password and proxy that `requests` would use."""
        import requests
        from yarl import URL

        prepared: Any = requests.Session().prepare_request(requests.Request("GET", self.store.http_url(tar)))
        proxy = requests.utils.select_proxy(prepared.url, requests.utils.get_environ_proxies(prepared.url))
        headers = {"Accept-Encoding": "identity"}
        if "Authorization" in prepared.headers:
            headers["Authorization"] = prepared.headers["Authorization"]
        request = {"url": URL(prepared.url, encoded=True).with_user(None), "headers": headers, "proxy": proxy}
        self._requests[tar] = request
        return request


def _in_a_thread(work: Callable[[], bytes]) -> asyncio.Future[bytes]:
    """Not in an executor, which would keep a stopped command waiting for a silent server."""
    result: Future[bytes] = Future()

    def run() -> None:
        if result.set_running_or_notify_cancel():
            try:
                result.set_result(work())
            except Exception as error:
                result.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return asyncio.wrap_future(result)
