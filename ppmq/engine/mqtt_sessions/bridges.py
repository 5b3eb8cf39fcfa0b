"""What the daemon knows of the processes that run its bridges. Their backlogs are sessions."""

from typing import Any

from msgspec import Struct

from ppmq.config.bridges import BRIDGE_PREFIX
from ppmq.engine.core.client import Client
from ppmq.engine.mqtt_sessions.acl import AclCache
from ppmq.engine.mqtt_sessions.session import BRIDGE_USER, Session
from ppmq.protocol.errors import quoted


class BridgeReport(Struct, frozen=True):
    error: str | None = None  # This is why it is down, or while it is up, why it does not carry everything.
    refused: int = 0  # The process has dropped this many messages, because the other broker refused them.


class BridgeStates:
    def __init__(self, sessions: dict[str, Session], acl: AclCache) -> None:
        self._sessions, self._acl = sessions, acl
        self._reports: dict[str, tuple[Client, BridgeReport]] = {}  # The keys are the sessions' client ids.

    def runner(self, client_id: str) -> Client | None:
        """Return the client that runs this bridge, if one does."""
        return self._reports[client_id][0] if client_id in self._reports else None

    def report(self, client_id: str, client: Client, report: BridgeReport) -> None:
        self._reports[client_id] = client, report

    def disconnect(self, client: Client) -> None:
        if self._reports:
            self._reports = {key: each for key, each in self._reports.items() if each[0] is not client}

    def sessions(self) -> list[Session]:
        """Return the sessions of all bridges, also of those that have left the config."""
        return [session for session in self._sessions.values() if session.entry.user == BRIDGE_USER]

    def describe(self, session: Session) -> dict[str, Any]:
        _, report = self._reports.get(session.client_id, (None, None))
        if session.client_id not in self._acl.bridges:
            state = "orphaned"
        else:
            state = "connected" if session.sink else "down" if report else "not_running"
        report = report or BridgeReport()
        return {"state": state, "error": report.error, "refused": report.refused}


def bridge_trouble(name: str, described: dict[str, Any]) -> str | None:
    """Say what an operator should know of a bridge, as `BridgeStates.describe` has it."""
    bridge, error = f"bridge {quoted(name)}", described["error"]
    match described["state"]:
        case "orphaned":
            return (
                f"{bridge} has left the config; `ppmq sessions end {quoted(BRIDGE_PREFIX + name)}` frees it"
            )
        case "not_running":
            return f"{bridge} is not running; start `ppmq bridge`"
        case "down":
            return f"{bridge} is down: {error or 'it is connecting'}"
    return f"{bridge}: {error}" if error else None
