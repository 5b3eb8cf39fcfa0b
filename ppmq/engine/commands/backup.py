"""BACKUP, which reads a snapshot of the whole store."""

from msgspec import msgpack

from ppmq.engine.commands.request import LongReply, Reply, Request, Step
from ppmq.protocol.errors import Code, Refused
from ppmq.storage.chunks import CHUNK_BYTES
from ppmq.storage.interface import SnapshotLost


def backup(request: Request) -> Step:
    request.require_admin()
    after = request.optional("after")
    return _go_on(request, after) if after else _begin(request)


def _begin(request: Request) -> Step:
    snapshots = request.state.snapshots
    snapshots.check_limit(request.client)

    def step() -> LongReply:
        snapshots.reserve(request.client)
        request.log_action()
        yield  # The commit comes first, so that the snapshot has the client's earlier frames.
        size_bytes = request.state.context.writes.store.usage().bytes
        return {"bytes": size_bytes, "next": snapshots.begin(request.client)}

    return step


def _go_on(request: Request, after: str) -> Step:
    """The pairs are read before the step, because that may fail. Reading changes nothing in the store."""
    request.check_reply_room(CHUNK_BYTES)
    try:
        pairs, token = request.state.snapshots.read(request.client, after)
    except SnapshotLost as error:
        raise Refused(Code.POSITION_LOST, f"the snapshot is gone: {error}") from None
    reply: Reply = {"pairs": msgpack.encode(pairs)}
    return lambda: reply | {"next": token} if token else reply
