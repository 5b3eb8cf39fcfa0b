"""Talks to PostgreSQL.

A commit is one statement, so it takes one round trip, and a frozen daemon locks no row.
"""

import math
from collections.abc import Generator, Mapping, Sequence
from hashlib import sha256
from struct import Struct
from time import monotonic
from typing import Any, ClassVar

import psycopg
from psycopg.adapt import Dumper
from psycopg.conninfo import make_conninfo
from psycopg.pq import Format

from ppmq.config.store_url import StoreUrl
from ppmq.storage.remote import long_keys
from ppmq.storage.remote.database import Capacity, Fence
from ppmq.storage.remote.long_keys import row_id, whole

# A query plan is made once, perhaps while the table is tiny, and must still serve when it is huge.
_SESSION = """
SET enable_seqscan = off; SET enable_bitmapscan = off; SET jit = off;
SET plan_cache_mode = force_generic_plan;
SET default_transaction_isolation = 'read committed'; SET client_min_messages = warning;
SET tcp_keepalives_idle = 10; SET tcp_keepalives_interval = 5; SET tcp_keepalives_count = 4;
SELECT set_config('synchronous_commit', 'on', false) WHERE current_setting('synchronous_commit') = 'off'
"""
_CREATE = """
CREATE TABLE {0}_pairs (id bytea PRIMARY KEY, long_key bytea, size integer NOT NULL, value bytea NOT NULL);
ALTER TABLE {0}_pairs ALTER value SET STORAGE EXTERNAL;
CREATE TABLE {0}_fence (
    id integer PRIMARY KEY, holder text NOT NULL, commits bigint NOT NULL, size bigint NOT NULL);
INSERT INTO {0}_fence VALUES (1, '', 0, 0)
"""
_COMMIT = """
WITH fence AS (
    UPDATE {0}_fence SET commits = %(commits)s::bigint, size = size + %(added)s::bigint - (
        SELECT coalesce(sum(size), 0) FROM {0}_pairs WHERE id = ANY(%(gone)b || %(ids)b))
    WHERE id = 1 AND holder = %(holder)s AND commits = %(earlier)s::bigint RETURNING size
), deleted AS (
    DELETE FROM {0}_pairs WHERE id = ANY(%(gone)b) AND EXISTS (SELECT FROM fence)
), written AS (
    INSERT INTO {0}_pairs SELECT id, key, length(coalesce(key, id)) + length(value), value
    FROM unnest(%(ids)b, %(keys)b, %(values)b) AS new (id, key, value)
    WHERE EXISTS (SELECT FROM fence)
    ON CONFLICT (id) DO UPDATE SET size = excluded.size, value = excluded.value
)
SELECT size FROM fence
"""
_INDEX = """
SELECT id, long_key, size FROM {0}_pairs
WHERE id >= %b AND id < %b AND (long_key IS NULL AND id >= %b OR long_key >= %b AND long_key < %b)
ORDER BY id LIMIT %s::bigint
"""
_ARRAY_HEAD, _LENGTH = Struct(">5i").pack, Struct(">i").pack
_BYTEA = psycopg.postgres.types["bytea"].oid


class _Connection(psycopg.Connection[Any]):
    """Abandons a slow call without cancelling it: a cancelled commit can report success unreplicated."""

    timeout_s = 0.0

    def wait(self, gen: Any, *args: Any, **kwargs: Any) -> Any:
        return super().wait(_bounded(gen, self.timeout_s), *args, **kwargs)


def _bounded(steps: Generator[Any, Any, Any], timeout_s: float) -> Generator[Any, Any, Any]:
    """Put a time limit on a call. This works because psycopg resumes a waiting call ten times a second."""
    deadline_s = monotonic() + timeout_s
    try:
        wanted = next(steps)
        while monotonic() < deadline_s:
            wanted = steps.send((yield wanted))
    except StopIteration as end:
        return end.value
    raise TimeoutError(f"no answer within {timeout_s:g}s")


class _Array(list[bytes | None]):
    """Marks a list as a bytea[]. psycopg would search a plain list for its type, and fail if empty."""


class _ArrayDumper(Dumper):
    format = Format.BINARY
    oid = psycopg.postgres.types["bytea"].array_oid

    def dump(self, obj: _Array) -> bytes:
        """Encode for PostgreSQL's array_recv: dimensions, flags, item type, length, first index, items."""
        parts = [_ARRAY_HEAD(1, None in obj, _BYTEA, len(obj), 1)]
        for item in obj:
            parts += (_LENGTH(-1),) if item is None else (_LENGTH(len(item)), item)
        return b"".join(parts)


class Database:
    faults: ClassVar[tuple[type[Exception], ...]] = (psycopg.Error, OSError, UnicodeError)

    def __init__(self, url: StoreUrl) -> None:
        self.url = url
        self._connection: _Connection | None = None
        self._warnings: list[str] = []

    def connect(self) -> None:
        url = self.url
        parts = {"host": url.host, "port": url.port, "user": url.user, "password": url.password}
        if url.hosts:
            parts["host"] = ",".join(host for host, _ in url.hosts)
            parts["port"] = ",".join(str(port or "") for _, port in url.hosts)
            parts["target_session_attrs"] = "read-write"  # Otherwise libpq would settle for a standby.
        ours = {
            "dbname": url.database,
            "application_name": "ppmq",
            "connect_timeout": math.ceil(url.timeout_s),
        }
        self._connection = _Connection.connect(
            make_conninfo("", **parts | ours | url.options), autocommit=True
        )
        self._connection.timeout_s = url.timeout_s
        self._connection.add_notice_handler(
            lambda notice: self._warnings.append(notice.message_primary or "")
        )
        self._connection.adapters.register_dumper(_Array, _ArrayDumper)
        self._cursor = self._connection.cursor(binary=True)
        self._connection.execute(f"SET lock_timeout = {math.ceil(url.timeout_s * 1000)}; {_SESSION}")

    def lock(self) -> bool:
        [(schema,)] = self._rows("SELECT current_schema()")
        number = int.from_bytes(sha256(f"ppmq {schema} {self.url.prefix}".encode()).digest()[:7])
        return bool(self._rows("SELECT pg_try_advisory_lock(%s::bigint)", [number])[0][0])

    def break_lock(self) -> bool:
        return False

    def prepare(self) -> None:
        assert self._connection
        if self.fence() is None:
            self._connection.execute(_CREATE.format(self.url.prefix))

    def weaknesses(self) -> list[str]:
        [(fsync, commit)] = self._rows(
            "SELECT current_setting('fsync'), current_setting('synchronous_commit')"
        )
        weaknesses = {
            "fsync is off": fsync == "off",
            f"synchronous_commit is {commit}, not on, so no commit waits for a standby's disk": (
                commit not in ("on", "remote_apply")
            ),
        }
        return [weakness for weakness, found in weaknesses.items() if found]

    def fence(self) -> Fence | None:
        try:
            rows = self._rows("SELECT holder, commits, size FROM {0}_fence WHERE id = 1")
        except psycopg.errors.UndefinedTable:
            return None
        return Fence(*rows[0]) if rows else None

    def claim(self, earlier_holder: str, holder: str) -> bool:
        query = "UPDATE {0}_fence SET holder = %s WHERE id = 1 AND holder = %s RETURNING 1"
        return bool(self._rows(query, [holder, earlier_holder]))

    def commit(self, fence: Fence, commits: int, batch: Mapping[bytes, bytes | None]) -> int | None:
        written = {key: value for key, value in batch.items() if value is not None}
        parameters = {
            "holder": fence.holder,
            "earlier": fence.commits,
            "commits": commits,
            "added": sum(map(len, written)) + sum(map(len, written.values())),
            "gone": _Array(row_id(key) for key, value in batch.items() if value is None),
            "ids": _Array(map(row_id, written)),
            "keys": _Array(map(whole, written)),
            "values": _Array(written.values()),
        }
        self._warnings.clear()
        rows = self._rows(_COMMIT, parameters)
        if self._warnings:
            # A warning may say that someone cancelled the commit's wait for a synchronous replica.
            raise psycopg.OperationalError(self._warnings[0])
        return rows[0][0] if rows else None

    def index(self, start: bytes, stop: bytes, limit: int) -> list[tuple[bytes, int]]:
        def select(first_id: bytes, stop_id: bytes, limit: int) -> list[long_keys.Row]:
            return self._rows(_INDEX, [first_id, stop_id, start, start, stop, limit])

        return long_keys.index(select, start, stop, limit)

    def values(self, keys: Sequence[bytes]) -> list[bytes | None]:
        ids = list(map(row_id, keys))
        found = dict(self._rows("SELECT id, value FROM {0}_pairs WHERE id = ANY(%b)", [_Array(ids)]))
        return list(map(found.get, ids))

    def capacity(self) -> Capacity:
        return Capacity()

    def close(self) -> None:
        if self._connection:
            self._connection.close()

    def _rows(self, query: str, parameters: Sequence[object] | Mapping[str, object] = ()) -> list[Any]:
        return self._cursor.execute(query.format(self.url.prefix), parameters, prepare=True).fetchall()
