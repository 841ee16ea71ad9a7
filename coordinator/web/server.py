"""Serves an application on a thread of its own."""

import asyncio
import logging
import ssl
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from functools import lru_cache
from tempfile import TemporaryFile
from typing import Any

from aiohttp import web
from aiohttp.http import HttpProcessingError

from coordinator.rpc.access import Access, Pems
from latefleet.api.addresses import join_address
from latefleet.api.errors import InvalidArgument
from latefleet.api.settings import MAX_QUERY_CHARACTERS

_LONGEST_URL = 12 * MAX_QUERY_CHARACTERS + 1024  # a character is up to 4 bytes of %XX


class WebServer:
    def __init__(
        self,
        application: web.Application,
        host: str,
        port: int,
        access: Access,
        grace: float,
        shared: bool = False,
    ) -> None:
        """`grace` is the seconds that `stop` gives the requests that have begun.

        Only a `shared` port can be bound by other processes too.
        """
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="http", daemon=True)
        self._thread.start()
        self._runner = web.AppRunner(
            application,
            access_log=None,  # an access log would record queries
            logger=_LOG,
            handler_cancellation=True,
            auto_decompress=False,
            max_line_size=_LONGEST_URL,
            shutdown_timeout=grace,
        )
        self._stopping: Future[None] | None = None
        try:
            self._run(self._listen(host, port, _tls(access), shared)).result()
        except OSError as error:
            self.close()
            raise InvalidArgument(
                f"cannot listen on {join_address(host, port)}: {error.strerror}; change --http"
            ) from None
        self.address = join_address(host, self._runner.addresses[0][1])

    def stop(self) -> Future[None]:
        """Stops accepting requests."""
        self._stopping = self._stopping or self._run(self._runner.cleanup())
        return self._stopping

    def close(self) -> None:
        """Waits for the requests that have begun."""
        self.stop().result()
        if self._loop.is_closed():
            return
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _listen(self, host: str, port: int, tls: ssl.SSLContext | None, shared: bool) -> None:
        await self._runner.setup()
        site = web.TCPSite(
            self._runner, host, port, ssl_context=tls, backlog=1024, reuse_port=shared
        )
        await site.start()

    def _run(self, work: Coroutine[Any, Any, None]) -> Future[None]:
        return asyncio.run_coroutine_threadsafe(work, self._loop)


def _is_safe_to_log(record: logging.LogRecord) -> bool:
    """aiohttp quotes a malformed request, whose line may hold a query or a token."""
    return not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError))


_LOG = logging.getLogger(__name__)
_LOG.addFilter(_is_safe_to_log)


def _tls(access: Access) -> ssl.SSLContext | None:
    """Each new connection gets the newest certificates."""
    if access.pems is None:
        return None
    context_of = lru_cache(maxsize=1)(_context)

    def use_newest(connection: ssl.SSLObject, name: str | None, first: ssl.SSLContext) -> None:
        connection.context = context_of(access.pems)

    context = _context(access.pems)
    context.sni_callback = use_newest  # type: ignore[assignment]
    # A resumed session would skip the check against the newest authorities.
    context.options |= ssl.OP_NO_TICKET
    context.num_tickets = 0
    return context


def _context(pems: Pems) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    # ssl reads keys only from files. These have no names, so nothing is left behind.
    with TemporaryFile() as certificate, TemporaryFile() as key:
        for file, content in ((certificate, pems.certificate), (key, pems.key)):
            file.write(content)
            file.seek(0)
        context.load_cert_chain(f"/dev/fd/{certificate.fileno()}", f"/dev/fd/{key.fileno()}")
    if pems.client_ca is not None:
        context.load_verify_locations(cadata=pems.client_ca.decode("ascii", "ignore"))
        context.verify_mode = ssl.CERT_REQUIRED
    return context
