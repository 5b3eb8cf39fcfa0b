"""These errors arise on the client's side. An error that the daemon answers with is a `Refused`."""

from ppmq.protocol.errors import Error


class Unavailable(Error):
    """The daemon was not reached, or was silent. If `uncertain`, the call may have taken effect."""

    def __init__(self, message: str, uncertain: bool = False) -> None:
        super().__init__(message, uncertain)
        self.message = message
        self.uncertain = uncertain

    def __str__(self) -> str:
        return f"{self.message}; the call may have taken effect" if self.uncertain else self.message


class Closed(Error):
    """The client, subscription or transaction is over."""


class Incomplete(Error):
    """`publish_many` stopped. The first `stored` messages are stored, and the next `uncertain` may be."""

    def __init__(self, cause: Error, stored: int, uncertain: int) -> None:
        super().__init__(cause, stored, uncertain)
        self.cause = cause
        self.stored = stored
        self.uncertain = uncertain

    def __str__(self) -> str:
        doubt = f", and perhaps the next {self.uncertain}" if self.uncertain else ""
        return f"stopped at message {self.stored + 1} ({self.stored} stored{doubt}): {self.cause}"
