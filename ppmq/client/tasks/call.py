"""A `TaskCall` is the handle of one enqueued call, and `TaskFailed` says that it has no result."""

from collections.abc import Callable
from datetime import datetime
from typing import Any, Generic, Literal, Protocol, TypeVar

from msgspec import DecodeError, Struct, convert, field, json

from ppmq.client.core.channel import Reply
from ppmq.client.messages import Fields
from ppmq.client.tasks.connection import ENDED, Connection
from ppmq.client.tasks.encoding import Signature, decode_result
from ppmq.client.times import Duration, instant_of, wait_seconds
from ppmq.protocol.errors import Code, Error, Refused, quoted

R_co = TypeVar("R_co", covariant=True)
State = Literal["queued", "running", "done", "failed", "cancelled"]


class TaskFailed(Error):
    """The call has ended without a result. Its `state` is failed or cancelled, and `detail` a traceback."""

    def __init__(self, id: str, state: str, reason: str, detail: str | None = None) -> None:
        super().__init__(id, state, reason, detail)
        self.id, self.state, self.reason, self.detail = id, state, reason, detail
        if detail:
            self.add_note(f"In the worker:\n{detail}")

    def __str__(self) -> str:
        return f"call {self.id} has ended as {self.state}: {self.reason}"


class Status(Struct):
    """This is all that the daemon knows of a call. `reason` and `detail` are the last failed attempt's."""

    state: State
    attempts: int = 0
    result: str | None = None
    progress: str | None = None
    reason: str | None = None
    detail: str | None = None
    message: Fields | None = None
    # These stay text, since under freezegun `datetime` names a class that msgspec cannot make.
    _enqueued: str | None = field(default=None, name="enqueued")
    _started: str | None = field(default=None, name="started")
    _ended: str | None = field(default=None, name="ended")

    @property
    def enqueued(self) -> datetime | None:
        return instant_of(self._enqueued)

    @property
    def started(self) -> datetime | None:
        return instant_of(self._started)

    @property
    def ended(self) -> datetime | None:
        return instant_of(self._ended)


class TaskQueue(Protocol):
    """A task and its calls need this much of their `Tasks`."""

    name: str

    def _connection(self) -> Connection: ...

    def _signature_of(self, task: str) -> Signature | None: ...


class TaskCall(Generic[R_co]):
    """Each method asks the daemon, and has a twin for async code whose name begins with `a`."""

    __slots__ = ("_queue", "id")

    def __init__(self, queue: TaskQueue, id: str) -> None:
        self._queue, self.id = queue, id

    def __repr__(self) -> str:
        return f"<TaskCall {self.id} of {self._queue.name!r}>"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TaskCall) and (self._queue.name, self.id) == (other._queue.name, other.id)

    def __hash__(self) -> int:
        return hash(self.id)

    def state(self) -> State:
        return self._status().state

    async def astate(self) -> State:
        return (await self._astatus()).state

    def progress(self) -> Any:
        """Return what the task last gave to `Tasks.report`, or None."""
        return json.decode(self._status().progress or "null")

    async def aprogress(self) -> Any:
        return json.decode((await self._astatus()).progress or "null")

    def cancel(self) -> bool:
        """Cancel the call, also if it is running. Return False if it was done or had failed already."""
        return bool(self._queue._connection().request(self._frame("CANCEL"))["state"] == "cancelled")

    async def acancel(self) -> bool:
        return bool((await self._queue._connection().arequest(self._frame("CANCEL")))["state"] == "cancelled")

    def result(self, timeout: Duration | None = None) -> R_co:
        """Wait for the value. Raise TaskFailed if there is none, or TimeoutError if the call goes on."""
        return self._outcome(self._queue._connection().wait(self.id, wait_seconds(timeout)))

    async def aresult(self, timeout: Duration | None = None) -> R_co:
        return self._outcome(await self._queue._connection().await_(self.id, wait_seconds(timeout)))

    def _status(self, peek: bool = False) -> Status:
        """With `peek`, the status has the call's message for as long as a queue has that."""
        return convert(self._queue._connection().request(self._frame("CALL", peek)), Status)

    async def _astatus(self, peek: bool = False) -> Status:
        return convert(await self._queue._connection().arequest(self._frame("CALL", peek)), Status)

    def _frame(self, command: str, peek: bool = False) -> Reply:
        return {"command": command, "topic": self._queue.name, "call": self.id, "peek": peek or None}

    def _outcome(self, reply: Reply | None) -> R_co:
        if reply is None or reply["state"] not in ENDED:
            cause = f"is still {reply['state']}" if reply else "may go on; the daemon does not answer"
            raise TimeoutError(f"call {self.id} {cause}")
        if reply["state"] != "done":
            raise TaskFailed(self.id, reply["state"], reply.get("reason", ""), reply.get("detail"))
        value: R_co = _value(reply["result"], self._queue._signature_of) if "result" in reply else None  # type: ignore[assignment]
        return value


def _value(text: str, signature_of: Callable[[str], Signature | None]) -> Any:
    """A process that lacks the task gets its result as plain JSON values."""
    try:
        result = decode_result(text)
    except DecodeError as error:
        raise Refused(Code.INVALID, f"the result is not a task's: {quoted(str(error))}") from None
    signature = signature_of(result.task)
    return signature.decode("return", result.value) if signature else json.decode(result.value)
