"""Talks to Redis, which holds a hash of the pairs and a sorted set of their keys.

Each atomic step is a script.
"""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import redis

from ppmq.config.store_url import StoreUrl
from ppmq.storage.interface import StoreUnusable
from ppmq.storage.remote.database import Fence

# At maxmemory Redis refuses a script only at its first write, and never a deletion. So each begins with one,
# which lets acks through. Publishes are refused earlier, by `free_bytes`.
_WRITING = "local fence, values, keys = unpack(KEYS) redis.call('HDEL', fence, '')\n"
_CREATE = f"""{_WRITING}
if redis.call('EXISTS', fence) == 0 then redis.call('HSET', fence, 'holder', '', 'commits', 0, 'size', 0) end
"""
_CLAIM = f"""{_WRITING}
if redis.call('HGET', fence, 'holder') ~= ARGV[1] then return 0 end
redis.call('HSET', fence, 'holder', ARGV[2])
return 1
"""
_COMMIT = f"""{_WRITING}
local found = redis.call('HMGET', fence, 'holder', 'commits')
if found[1] ~= ARGV[1] or found[2] ~= ARGV[2] then return false end
local growth, written = 0, 5 + tonumber(ARGV[4])
for at = 5, written - 1 do
    local key = ARGV[at]
    if redis.call('ZREM', keys, key) == 1 then
        growth = growth - #key - redis.call('HSTRLEN', values, key)
        redis.call('HDEL', values, key)
    end
end
for at = written, #ARGV, 2 do
    local key, value = ARGV[at], ARGV[at + 1]
    if redis.call('ZADD', keys, 0, key) == 1 then
        growth = growth + #key + #value
    else
        growth = growth + #value - redis.call('HSTRLEN', values, key)
    end
    redis.call('HSET', values, key, value)
end
redis.call('HSET', fence, 'commits', ARGV[3])
return redis.call('HINCRBY', fence, 'size', string.format('%d', growth))
"""
_INDEX = """
local found = {}
for at, key in ipairs(redis.call('ZRANGEBYLEX', KEYS[3], ARGV[1], ARGV[2], 'LIMIT', 0, ARGV[3])) do
    found[at] = {key, #key + redis.call('HSTRLEN', KEYS[2], key)}
end
return found
"""
_TLS_OPTIONS = {"ssl_ca": "ssl_ca_certs", "ssl_cert": "ssl_certfile", "ssl_key": "ssl_keyfile"}


class Database:
    faults: ClassVar[tuple[type[Exception], ...]] = (redis.RedisError, OSError, UnicodeError)

    def __init__(self, url: StoreUrl) -> None:
        self.url = url
        self._keys = [f"{url.prefix}:{name}" for name in ("fence", "values", "keys")]
        # We use bare connections, since the driver's client would reconnect and retry unasked.
        self._connection, self._locker = _connection(url), _connection(url)

    def connect(self) -> None:
        self._connection.connect()

    def lock(self) -> bool:
        """Take the lock by subscribing to a channel.

        Unlike a key, a subscription ends with its connection.
        """
        channel = f"{self.url.prefix}:{int(self.url.database or 0)}:in-use"
        self._locker.send_command("SUBSCRIBE", channel)
        self._locker.read_response()
        if self._ask("PUBSUB", "NUMSUB", channel)[1] == 1:
            return True
        self._locker.disconnect()
        return False

    def prepare(self) -> list[str]:
        if (policy := self._memory().get("maxmemory_policy", "")).startswith("allkeys"):
            raise StoreUnusable(
                f"{self.url} may evict messages: set maxmemory-policy noeviction, not {policy}"
            )
        self._run(_CREATE)
        try:
            names = self._ask("CONFIG", "GET", "*append*")
        except redis.ResponseError:
            return ["it does not allow CONFIG GET, so appendonly and appendfsync are unknown"]
        found = {name.decode(): value.decode() for name, value in zip(names[::2], names[1::2], strict=True)}
        safe = {"appendonly": "yes", "appendfsync": "always", "no-appendfsync-on-rewrite": "no"}
        return [
            f"{name} is {found.get(name)}, not {safe[name]}" for name in safe if found.get(name) != safe[name]
        ]

    def fence(self) -> Fence | None:
        holder, commits, size_bytes = self._ask("HMGET", self._keys[0], "holder", "commits", "size")
        return None if holder is None else Fence(holder.decode(), int(commits), int(size_bytes))

    def claim(self, earlier_holder: str, holder: str) -> bool:
        return bool(self._run(_CLAIM, earlier_holder, holder))

    def commit(self, fence: Fence, commits: int, batch: Mapping[bytes, bytes | None]) -> int | None:
        gone = [key for key, value in batch.items() if value is None]
        written = (part for pair in batch.items() if pair[1] is not None for part in pair)
        size_bytes: int | None = self._run(
            _COMMIT, fence.holder, fence.commits, commits, len(gone), *gone, *written
        )
        return size_bytes

    def index(self, start: bytes, stop: bytes, limit: int) -> list[tuple[bytes, int]]:
        return [(key, size_bytes) for key, size_bytes in self._run(_INDEX, b"[" + start, b"(" + stop, limit)]

    def values(self, keys: Sequence[bytes]) -> list[bytes | None]:
        return list(self._ask("HMGET", self._keys[1], *keys))

    def free_bytes(self) -> int | None:
        memory = self._memory()
        limit_bytes = int(memory.get("maxmemory", 0))
        return max(0, limit_bytes - int(memory["used_memory"])) if limit_bytes else None

    def close(self) -> None:
        self._connection.disconnect()
        self._locker.disconnect()

    def _memory(self) -> dict[str, str]:
        lines = self._ask("INFO", "memory").decode().splitlines()
        return dict(line.split(":", 1) for line in lines if ":" in line)

    def _run(self, script: str, *arguments: object) -> Any:
        return self._ask("EVAL", script, len(self._keys), *self._keys, *arguments)

    def _ask(self, *words: object) -> Any:
        self._connection.send_command(*words)
        return self._connection.read_response()


def _connection(url: StoreUrl) -> Any:
    options: dict[str, Any] = {
        "db": int(url.database or 0),
        "username": url.user,
        "password": url.password,
        "socket_timeout": url.timeout_s,
        "socket_connect_timeout": url.timeout_s,
        "protocol": 2,
    }
    kind: Any = redis.Connection
    if "unix_socket" in url.options:
        kind, options["path"] = redis.UnixDomainSocketConnection, url.options["unix_socket"]
        return kind(**options)
    if url.scheme == "rediss":
        kind, options["ssl_check_hostname"] = redis.SSLConnection, True
        options |= {_TLS_OPTIONS[name]: value for name, value in url.options.items()}
    return kind(host=url.host or "localhost", port=url.port or 6379, **options)
