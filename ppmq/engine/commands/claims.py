"""Claims, by which workers handle each id once. A claim's value is its holder, or empty once it is done."""

from ppmq.engine.commands.request import Reply, Request, Step
from ppmq.engine.core import keys
from ppmq.engine.core.ttl_store import ttl_key
from ppmq.protocol.limits import SECOND_NS

_DONE = ""
_LEASE_NS = 30 * SECOND_NS
_REMEMBER_NS = 24 * 3600 * SECOND_NS


def acquire(request: Request) -> Step:
    (key, holder), ttl_store = _claim(request), request.state.ttl_store
    lease_ns = request.duration_ns("ttl") or _LEASE_NS

    def step() -> Reply:
        expires_ns, other = ttl_store.stored(key) or (0, holder)
        left_ns = expires_ns - request.state.context.wall.now_ns()
        if left_ns > 0 and other != holder:
            return {"state": "done"} if other == _DONE else {"state": "busy", "wait": left_ns / SECOND_NS}
        if left_ns := request.state.leases.others_left_ns(key, holder):
            return {"state": "busy", "wait": left_ns / SECOND_NS}
        ttl_store.put(key, holder, lease_ns)
        request.state.leases.grant(key, holder, lease_ns)
        return {"state": "acquired"}

    return step


def finish(request: Request) -> Step:
    (key, _), ttl_ns = _claim(request), request.duration_ns("ttl") or _REMEMBER_NS

    def step() -> None:
        request.state.ttl_store.put(key, _DONE, ttl_ns)
        request.state.leases.end(key)

    return step


def release(request: Request) -> Step:
    (key, holder), ttl_store = _claim(request), request.state.ttl_store

    def step() -> None:
        if ttl_store.get(key) == holder:
            ttl_store.delete(key)
        if not request.state.leases.others_left_ns(key, holder):
            request.state.leases.end(key)

    return step


def _claim(request: Request) -> tuple[bytes, str]:
    return ttl_key(keys.CLAIM, request.queue().id, request.text("claim")), request.text("holder")
