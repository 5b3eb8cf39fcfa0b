"""Talks to MySQL and MariaDB. A value is stored in pieces, since none may pass max_allowed_packet."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from hashlib import sha256
from typing import Any, ClassVar

import pymysql
from pymysql.constants import CLIENT, ER

from ppmq.config.errors import ConfigError
from ppmq.config.store_url import StoreUrl
from ppmq.storage.remote import long_keys
from ppmq.storage.remote.database import Capacity, Fence
from ppmq.storage.remote.long_keys import row_id, whole

_PIECE_BYTES = 256 << 10
_PACKET_BYTES = 1 << 20  # A statement or packet ends once it has passed this size, so 4 MiB always hold it.
_IDS_A_STATEMENT = 200

# A daemon that is silent for wait_timeout loses its locks. A live one calls every second.
_SESSION = """
SET SESSION sql_mode = 'STRICT_ALL_TABLES,NO_ENGINE_SUBSTITUTION', wait_timeout = 30,
    innodb_lock_wait_timeout = {0}, lock_wait_timeout = {0};
SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED
"""
_CREATE = f"""
CREATE TABLE IF NOT EXISTS {{0}}_pairs (
    id VARBINARY({long_keys.ID_BYTES}), piece SMALLINT, long_key MEDIUMBLOB, size INT NOT NULL,
    value MEDIUMBLOB NOT NULL, PRIMARY KEY (id, piece)) ENGINE = InnoDB ROW_FORMAT = DYNAMIC;
CREATE TABLE IF NOT EXISTS {{0}}_fence (
    id INT PRIMARY KEY, holder VARBINARY(64) NOT NULL, commits BIGINT NOT NULL, size BIGINT NOT NULL
) ENGINE = InnoDB;
INSERT INTO {{0}}_fence SELECT 1, '', 0, coalesce(sum(size), 0) FROM {{0}}_pairs
"""


class Database:
    faults: ClassVar[tuple[type[Exception], ...]] = (pymysql.MySQLError, OSError, RuntimeError, UnicodeError)

    def __init__(self, url: StoreUrl) -> None:
        if pymysql.VERSION < (1, 2) and any(name.startswith("ssl_") for name in url.options):
            raise ConfigError(
                f"Store: PyMySQL {pymysql.VERSION_STRING} goes on in plain text if the server offers no TLS; "
                "install PyMySQL 1.2 or later"
            )
        self.url = url
        self._pairs, self._fence = f"{url.prefix}_pairs", f"{url.prefix}_fence"
        self._connection: pymysql.Connection[Any] | None = None

    def connect(self) -> None:
        url = self.url
        options: dict[str, Any] = dict(url.options)
        if "ssl_ca" in options:
            options |= {"ssl_verify_cert": True, "ssl_verify_identity": True}
        elif "unix_socket" in options:
            options["ssl_disabled"] = True
        self._connection = pymysql.connect(
            host=url.host,
            port=url.port or 3306,
            user=url.user,
            password=(url.password or "").encode(),
            database=url.database,
            autocommit=True,
            client_flag=CLIENT.MULTI_STATEMENTS,
            connect_timeout=url.timeout_s,
            read_timeout=url.timeout_s,
            write_timeout=url.timeout_s,
            **options,
        )
        self._rows(_SESSION.format(math.ceil(url.timeout_s)))

    def lock(self) -> bool:
        name = sha256(f"{self.url.database} {self.url.prefix}".encode()).hexdigest()[:32]
        return self._rows(f"SELECT GET_LOCK('ppmq-{name}', 0)") == [(1,)]

    def break_lock(self) -> bool:
        return False

    def prepare(self) -> None:
        if self.fence() is None:
            self._rows(_CREATE.format(self.url.prefix))

    def weaknesses(self) -> list[str]:
        [(flush, binlog, sync)] = self._rows(
            "SELECT @@innodb_flush_log_at_trx_commit, @@log_bin, @@sync_binlog"
        )
        weaknesses = {
            f"innodb_flush_log_at_trx_commit is {flush}, not 1": flush not in (1, 3),
            f"sync_binlog is {sync}, not 1": binlog and sync != 1,
        }
        return [weakness for weakness, found in weaknesses.items() if found]

    def fence(self) -> Fence | None:
        try:
            rows = self._rows(f"SELECT holder, commits, size FROM {self._fence} WHERE id = 1")
        except pymysql.ProgrammingError as error:
            if error.args[0] != ER.NO_SUCH_TABLE:
                raise
            return None
        return Fence(rows[0][0].decode(), *rows[0][1:]) if rows else None

    def claim(self, earlier_holder: str, holder: str) -> bool:
        old, new = _literal(earlier_holder.encode()), _literal(holder.encode())
        query = f"UPDATE {self._fence} SET holder = {new} WHERE id = 1 AND holder = {old}; SELECT ROW_COUNT()"
        return self._rows(query) == [(1,)]

    def commit(self, fence: Fence, commits: int, batch: Mapping[bytes, bytes | None]) -> int | None:
        try:
            for packet in _joined(self._statements(fence, commits, batch), ";"):
                rows = self._rows(packet)
        except pymysql.IntegrityError as error:
            if error.args[0] != ER.BAD_NULL_ERROR:
                raise
            return None
        return rows[0][0] if rows else None

    def index(self, start: bytes, stop: bytes, limit: int) -> list[tuple[bytes, int]]:
        def select(first_id: bytes, stop_id: bytes, limit: int) -> list[long_keys.Row]:
            return self._rows(
                f"SELECT id, long_key, size FROM {self._pairs} FORCE INDEX (PRIMARY) "
                f"WHERE id >= {_literal(first_id)} AND id < {_literal(stop_id)} AND piece = 0 "
                f"AND coalesce(long_key, id) >= {_literal(start)} "
                f"AND coalesce(long_key, id) < {_literal(stop)} ORDER BY id LIMIT {limit}"
            )

        return long_keys.index(select, start, stop, limit)

    def values(self, keys: Sequence[bytes]) -> list[bytes | None]:
        ids = list(map(row_id, keys))
        pieces: dict[bytes, list[bytes]] = {}
        for chosen in self._choices(ids):
            for found, _, piece in sorted(self._rows(f"SELECT id, piece, value FROM {chosen}")):
                pieces.setdefault(found, []).append(piece)
        return [b"".join(pieces[wanted]) if wanted in pieces else None for wanted in ids]

    def capacity(self) -> Capacity:
        return Capacity()

    def close(self) -> None:
        if self._connection:
            with suppress(pymysql.MySQLError):
                self._connection.close()

    def _statements(self, fence: Fence, commits: int, batch: Mapping[bytes, bytes | None]) -> Iterator[str]:
        """Yield the statements of a commit.

        A moved fence is a SQL error, which stops the rest. So a small commit takes one round trip.
        """
        written = {key: value for key, value in batch.items() if value is not None}
        ours = f"holder = {_literal(fence.holder.encode())} AND commits = {fence.commits}"
        yield "BEGIN"
        yield f"UPDATE {self._fence} SET commits = IF({ours}, {commits}, NULL) WHERE id = 1"
        yield f"SET @growth = {sum(map(len, written)) + sum(map(len, written.values()))}"
        for chosen in self._choices(list(map(row_id, batch))):
            yield f"SELECT @growth - coalesce(sum(size), 0) INTO @growth FROM {chosen}"
            yield f"DELETE {self._pairs} FROM {chosen}"  # Only this form takes an index hint.
        for rows in _joined((row for pair in written.items() for row in _rows_of(*pair)), ","):
            yield f"INSERT INTO {self._pairs} VALUES {rows}"
        yield (
            f"UPDATE {self._fence} SET size = size + @growth WHERE id = 1; "
            f"SELECT size FROM {self._fence} WHERE id = 1; COMMIT"
        )

    def _choices(self, ids: list[bytes]) -> Iterator[str]:
        for at in range(0, len(ids), _IDS_A_STATEMENT):
            some = ",".join(map(_literal, ids[at : at + _IDS_A_STATEMENT]))
            yield f"{self._pairs} FORCE INDEX (PRIMARY) WHERE id IN ({some})"

    def _rows(self, statements: str) -> list[Any]:
        assert self._connection
        cursor = self._connection.cursor()
        cursor.execute(statements)
        rows = list(cursor.fetchall())
        while cursor.nextset():
            rows += cursor.fetchall()
        return rows


def _literal(data: bytes | None) -> str:
    return "NULL" if data is None else f"x'{data.hex()}'"


def _rows_of(key: bytes, value: bytes) -> Iterator[str]:
    name = _literal(row_id(key))
    yield f"({name},0,{_literal(whole(key))},{len(key) + len(value)},{_literal(value[:_PIECE_BYTES])})"
    for piece, at in enumerate(range(_PIECE_BYTES, len(value), _PIECE_BYTES), 1):
        yield f"({name},{piece},NULL,0,{_literal(value[at : at + _PIECE_BYTES])})"


def _joined(parts: Iterable[str], separator: str) -> Iterator[str]:
    joined, size_bytes = [], 0
    for part in parts:
        joined.append(part)
        if (size_bytes := size_bytes + len(part)) >= _PACKET_BYTES:
            yield separator.join(joined)
            joined, size_bytes = [], 0
    if joined:
        yield separator.join(joined)
