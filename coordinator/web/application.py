"""The HTTP handlers. A call passes the same admission as in gRPC, and uses the same threads."""

import asyncio
import json
from collections.abc import Awaitable, Callable, Collection, Mapping
from concurrent.futures import Future
from functools import cache, partial
from importlib.resources import files
from math import inf
from typing import Any

from aiohttp import web
from grpc import StatusCode

from coordinator.rpc.admission import Ticket
from coordinator.web import browsers, colbert
from coordinator.web.bodies import MAX_BODY_BYTES, parse_body
from coordinator.web.context import HttpContext, HttpError
from coordinator.web.json_mapping import dump
from coordinator.web.openapi import describe
from coordinator.web.routes import Route, routes_of
from latefleet.api.errors import InvalidArgument, LatefleetError
from latefleet.wire.transport import check_timeout, code_of

Admit = Callable[[str, dict[str, str]], Ticket]  # takes a gRPC path and headers, or raises
Answer = Callable[[Any, HttpContext], dict[str, Any]]

_UPLOAD_SECONDS = 60
_FILE_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript"}


def make_application(
    servicers: Mapping[str, object],
    admit: Admit,
    is_healthy: Callable[[], bool],
    names: Collection[str] | None,
) -> web.Application:
    """`names` are the Host headers to accept, besides IP addresses. None accepts any."""
    routes = routes_of(servicers)
    search = next(route for route in routes if route.name == "search")
    description = cache(lambda: json.dumps(describe(routes, search)))

    async def call(route: Route, answer: Answer, request: web.Request) -> web.Response:
        headers = {name.lower(): value for name, value in request.headers.items()}
        browsers.check_site(headers)
        if names is not None:
            browsers.check_host(headers, names)
        timeout = _timeout(request)
        context = request["context"] = HttpContext(headers, timeout or inf)
        started, body = Future[None](), Future[bytes]()
        work = partial(_work, answer, request, context, started, body)
        try:
            async with asyncio.timeout(timeout):
                done = asyncio.wrap_future(admit(route.grpc_path, headers).submit(work))
                done.add_done_callback(asyncio.Future.exception)  # or asyncio logs the error
                if request.method == "POST":
                    await asyncio.wait([asyncio.wrap_future(started)])
                    body.set_result(await _read(request))
                # `await done` would cancel queued work, which must run to free its queue slot.
                await asyncio.wait([done])
            return _json(done.result())
        finally:
            body.cancel()
            context.end()

    async def health(request: web.Request) -> web.Response:
        serving = is_healthy()
        return _json(json.dumps({"serving": serving}), 200 if serving else 503)

    async def openapi(request: web.Request) -> web.Response:
        return _json(description())

    application = web.Application(middlewares=[_finish], client_max_size=MAX_BODY_BYTES)
    add = application.router.add_route
    for route in routes:
        add(route.verb, route.path, partial(call, route, route.answer))
    for verb in ("GET", "POST"):
        add(verb, colbert.PATH, partial(call, search, partial(colbert.answer, search)))
    application.router.add_get("/healthz", health)  # and HEAD
    add("GET", "/openapi.json", openapi)
    for file in (files(__package__) / "console").iterdir():
        if kind := _FILE_TYPES.get(file.name.rpartition(".")[2]):
            path = "/" + file.name.removesuffix("index.html")
            add("GET", path, partial(_file, file.read_bytes(), kind))
    return application


def _work(
    answer: Answer,
    request: web.Request,
    context: HttpContext,
    started: Future[None],
    body: Future[bytes],
) -> str:
    """Runs on a search thread. The body is read only now, so queued requests hold no memory."""
    if request.method == "GET":
        return dump(answer(colbert.from_url(request.query), context))
    started.set_result(None)
    try:
        return dump(answer(parse_body(body.result()), context))
    except RecursionError:
        raise InvalidArgument("the body is nested too deeply") from None


async def _read(request: web.Request) -> bytes:
    if (request.content_length or 0) > MAX_BODY_BYTES:
        raise web.HTTPRequestEntityTooLarge(MAX_BODY_BYTES, request.content_length or 0)
    try:
        async with asyncio.timeout(_UPLOAD_SECONDS):
            return await request.read()
    except (OSError, web.RequestPayloadError):
        raise InvalidArgument(f"the body did not arrive whole in {_UPLOAD_SECONDS} s") from None


def _timeout(request: web.Request) -> float | None:
    if request.method == "POST" and (others := request.query.keys() - {"timeout"}):
        raise InvalidArgument(f"give {min(others)!r:.60} in the JSON body, not in the URL")
    try:
        return check_timeout(float(request.query.get("timeout", inf)))
    except ValueError:
        raise InvalidArgument("timeout must be a positive number of seconds") from None


async def _file(content: bytes, kind: str, request: web.Request) -> web.Response:
    return web.Response(body=content, content_type=kind, charset="utf-8")


@web.middleware
async def _finish(
    request: web.Request, handler: Callable[[web.Request], Awaitable[web.StreamResponse]]
) -> web.StreamResponse:
    try:
        response = await handler(request)
    except (HttpError, LatefleetError, TimeoutError, web.HTTPException) as error:
        failure = _as_http_error(error)
        body = {"error": {"code": failure.code.name, "message": str(failure)}}
        response = _json(json.dumps(body), failure.status)
        if failure.code == StatusCode.UNAUTHENTICATED:
            response.headers["WWW-Authenticate"] = "Bearer"
        if isinstance(error, web.HTTPMethodNotAllowed):
            response.headers["Allow"] = error.headers["Allow"]
    response.headers.update(browsers.HEADERS)
    if "context" in request and (request_id := request["context"].trailers.get("x-request-id")):
        response.headers["X-Request-Id"] = request_id
    return response


def _as_http_error(error: Exception) -> HttpError:
    match error:
        case HttpError():
            return error
        case LatefleetError():
            return HttpError(code_of(error), str(error))
        case web.HTTPRequestEntityTooLarge():
            message = f"the body is over {MAX_BODY_BYTES >> 20} MiB; send less at once"
            return HttpError(StatusCode.RESOURCE_EXHAUSTED, message, error.status)
        case web.HTTPException():
            message = f"{error.reason}; /openapi.json lists the routes and their methods"
            return HttpError(StatusCode.UNIMPLEMENTED, message, error.status)
    return HttpError(StatusCode.DEADLINE_EXCEEDED, "the timeout passed before the answer was ready")


def _json(text: str, status: int = 200) -> web.Response:
    return web.Response(text=text, status=status, content_type="application/json")
