"""Makes password hashes, and checks passwords against them off the event loop."""

import asyncio
import hashlib
import hmac
import os
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from weakref import WeakValueDictionary

from scramp import ScramException, ScramMechanism

from ppmq.config.users import Verifier
from ppmq.daemon.auth.password_file import FileHash
from ppmq.protocol.errors import Code, Refused

PASSWORD_BYTES = 1024
_ITERATIONS = 600_000
_SALT_BYTES = 16
_QUEUED_HASHES = 128
_SCRAM = ScramMechanism("SCRAM-SHA-256")

StoredHash = Verifier | FileHash


def hash_password(password: str) -> Verifier:
    """Hash a password with a new salt. An unfit one raises ValueError, which does not quote it."""
    if len(password.encode()) > PASSWORD_BYTES:
        raise ValueError(f"the password is longer than {PASSWORD_BYTES} bytes")
    verifier = _derive(password, _ITERATIONS, os.urandom(_SALT_BYTES))
    if verifier is None:
        raise ValueError(
            "the password has a character that SCRAM forbids: a control character, one that Unicode 3.2 "
            "lacks (as it does most emoji), or a mix of writing directions"
        )
    return verifier


class Passwords:
    """Each host has one check at a time, so a host that guesses delays the others by one hash at most."""

    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(min(4, max(1, len(os.sched_getaffinity(0)) // 2)), "ppmq-login")
        self._key = os.urandom(32)
        self._verifiers: Mapping[str, StoredHash] = {}
        self._iterations = _ITERATIONS
        # For each verifier, this remembers a keyed digest of the password that matched.
        self._proven: dict[StoredHash, bytes] = {}
        self._host_locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._hashing: dict[asyncio.Future[bool], asyncio.Lock] = {}

    def load(self, verifiers: Mapping[str, StoredHash]) -> None:
        self._verifiers = verifiers
        own = [each.iterations for each in verifiers.values() if isinstance(each, Verifier)]
        self._iterations = max(own, default=_ITERATIONS)
        self._proven = {v: self._proven[v] for v in verifiers.values() if v in self._proven}

    async def check(self, user: str, password: str, host: str) -> bool:
        """Return whether the password is right, or raise Refused if too many checks wait.

        A remembered password is answered at once, so a guesser could take silence for a no. Hence every miss
        holds its host's lock for a whole hash, even if the guesser has hung up.
        """
        if len(password) > PASSWORD_BYTES:
            return False
        host_lock = self._host_locks.setdefault(host, asyncio.Lock())
        await host_lock.acquire()
        if len(self._hashing) >= _QUEUED_HASHES:
            host_lock.release()
            raise Refused(Code.UNAVAILABLE, "too many logins wait to be checked; try again")
        verifier = self._verifiers.get(user)
        digest = hmac.digest(self._key, password.encode(), "sha256")
        if hmac.compare_digest(digest, self._proven.get(verifier, b"") if verifier else b""):
            host_lock.release()
            return True

        def done(hashing: asyncio.Future[bool]) -> None:
            self._hashing.pop(hashing).release()
            if verifier and not hashing.cancelled() and hashing.result():
                self._proven[verifier] = digest

        loop = asyncio.get_running_loop()
        hashing = loop.run_in_executor(self._threads, _matches, password, verifier, self._iterations)
        self._hashing[hashing] = host_lock
        hashing.add_done_callback(done)
        return await asyncio.shield(hashing) and self._verifiers.get(user) == verifier

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)


def _matches(password: str, verifier: StoredHash | None, iterations: int) -> bool:
    """Check a password.

    A mismatch always costs `iterations`, so its timing does not show whether the user exists.
    """
    if isinstance(verifier, FileHash):
        if verifier.matches(password):
            return True
        verifier = None
    wanted = verifier or Verifier(iterations, bytes(_SALT_BYTES), b"", b"")
    derived = _derive(password, wanted.iterations, wanted.salt)
    if derived and hmac.compare_digest(derived.stored_key, wanted.stored_key):
        return True
    if left := iterations - (derived.iterations if derived else 0):
        hashlib.pbkdf2_hmac("sha256", b"", wanted.salt, left)
    return False


def _derive(password: str, iterations: int, salt: bytes) -> Verifier | None:
    """Return the password's verifier, or None if SASLprep forbids the password."""
    try:
        _, stored_key, server_key, _ = _SCRAM.make_auth_info(password, iterations, salt)
    except ScramException:
        return None
    return Verifier(iterations, salt, stored_key, server_key)
