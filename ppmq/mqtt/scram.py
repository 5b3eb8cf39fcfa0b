"""Implements MQTT 5's enhanced authentication by SCRAM-SHA-256, against the users' PasswordHash."""

import hmac
import os
from collections.abc import Mapping

from scramp import ScramException, ScramMechanism

from ppmq.config.users import UserSettings, Verifier
from ppmq.mqtt.codec.reasons import FatalProtocolError, Reason

METHOD = "SCRAM-SHA-256"
_MECHANISM = ScramMechanism(METHOD)
_DECOY_KEY = os.urandom(32)


class Scram:
    """Runs the server's side of one exchange. A failure raises FatalProtocolError."""

    def __init__(self, users: Mapping[str, UserSettings]) -> None:
        self._users = users
        self._server = _MECHANISM.make_server(self._look_up)
        self.user: str | None = None  # From the first step on, this is who the client claims to be.
        self.proven = False

    def step(self, data: bytes) -> bytes:
        try:
            if self.user is None:
                self._server.set_client_first(data.decode())
                return str(self._server.get_server_first()).encode()
            self._server.set_client_final(data.decode())
            self.proven = True
            return str(self._server.get_server_final()).encode()
        except (ScramException, ValueError, LookupError):
            raise FatalProtocolError(
                Reason.NOT_AUTHORIZED, "the SCRAM exchange failed: wrong user or password"
            ) from None

    def proven_user(self, users: Mapping[str, UserSettings]) -> str:
        """Return the user who has logged in, unless a reload changed the password during the exchange."""
        assert self.user is not None
        if self.user not in users or users[self.user].password_hash != self._users[self.user].password_hash:
            raise FatalProtocolError(Reason.NOT_AUTHORIZED, "the password has changed")
        return self.user

    def _look_up(self, name: object) -> tuple[bytes, bytes, bytes, int]:
        """Return a user's verifier.

        An unknown user gets a challenge like any other, which no proof answers.
        """
        self.user = str(name)
        user = self._users.get(self.user)
        if user and user.password_hash:
            verifier = Verifier.parse(user.password_hash)
        else:
            sample = next(
                (other.password_hash for other in self._users.values() if other.password_hash), None
            )
            salt = hmac.digest(_DECOY_KEY, self.user.encode(), "sha256")[:16]
            verifier = Verifier(
                Verifier.parse(sample).iterations if sample else 4096, salt, bytes(32), bytes(32)
            )
        return verifier.salt, verifier.stored_key, verifier.server_key, verifier.iterations
