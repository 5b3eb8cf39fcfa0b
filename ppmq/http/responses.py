"""Turns the engine's replies and refusals into HTTP responses."""

from aiohttp import hdrs, web

from ppmq.protocol.errors import Code, Refused

PRIVATE = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}

# Log shippers send a request again after 429 and 503, and not after the others.
_STATUS: dict[str, int] = {
    Code.DENIED: 403,
    Code.UNKNOWN_TOPIC: 404,
    Code.UNKNOWN_SUBSCRIBER: 404,
    Code.CONFLICT: 409,
    Code.TOO_LARGE: 413,
    Code.QUEUE_FULL: 429,
    Code.DISK_FULL: 503,
    Code.UNAVAILABLE: 503,
}


def of_reply(reply: bytes) -> web.Response:
    return web.Response(body=reply, content_type="application/json", headers=PRIVATE)


def of_refusal(refusal: Refused) -> web.Response:
    response = web.Response(status=_STATUS.get(refusal.code, 400), text=f"{refusal}\n", headers=PRIVATE)
    if response.status in (429, 503):
        response.headers[hdrs.RETRY_AFTER] = "1"
    return response
