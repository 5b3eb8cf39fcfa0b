"""Talks to Redis, which holds a hash of the pairs and a sorted set of their keys.

Each atomic step is a script.
"""

import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from time import monotonic
from typing import Any, ClassVar

import redis

from ppmq.config.store_url import StoreUrl
from ppmq.storage.interface import StoreUnusable
from ppmq.storage.remote.database import Capacity, Fence

# At maxmemory Redis refuses a script only at its first write, and never a deletion. So each begins with one,
# which lets acks through. Publishes are refused earlier, by `free_bytes`.
_WRITING = "local fence, values, keys = unpack(KEYS) redis.call('HDEL', fence, '')\n"
# Eviction takes whole keys, and tells nobody. Every read and commit ends here if one of ours is missing.
_INTACT = """
local stored, listed = redis.call('HLEN', KEYS[2]), redis.call('ZCARD', KEYS[3])
if stored ~= listed or stored == 0 and (redis.call('HGET', KEYS[1], 'size') or '0') ~= '0' then
    local lost = KEYS[stored <= listed and 2 or 3]
    return redis.error_reply('ERR Redis has evicted or lost the key ' .. lost .. ', with confirmed messages')
end
"""
# The fence and the sorted set follow from the values, so only the loss of those loses messages. This returns
# how many bytes were lost, and whether anything was rebuilt.
_PREPARE = f"""{_WRITING}
local size, stored = redis.call('HGET', fence, 'size'), redis.call('HLEN', values)
local is_whole = size and stored == redis.call('ZCARD', keys) and (stored > 0 or size == '0')
if is_whole then return {{0, 0}} end
local counted = 0
redis.call('DEL', keys)
for _, key in ipairs(redis.call('HKEYS', values)) do
    redis.call('ZADD', keys, 0, key)
    counted = counted + #key + redis.call('HSTRLEN', values, key)
end
if not size then redis.call('HSET', fence, 'holder', '', 'commits', 0) end
if stored == 0 then redis.call('HSET', fence, 'commits', 0) end
redis.call('HSET', fence, 'size', string.format('%d', counted))
return {{stored == 0 and tonumber(size) or 0, stored}}
"""
_CLAIM = f"""{_WRITING}
if redis.call('HGET', fence, 'holder') ~= ARGV[1] then return 0 end
redis.call('HSET', fence, 'holder', ARGV[2])
return 1
"""
_COMMIT = f"""{_WRITING}{_INTACT}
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
_FENCE = f"{_INTACT}return redis.call('HMGET', KEYS[1], 'holder', 'commits', 'size')"
_INDEX = f"""{_INTACT}
local found = {{}}
for at, key in ipairs(redis.call('ZRANGEBYLEX', KEYS[3], ARGV[1], ARGV[2], 'LIMIT', 0, ARGV[3])) do
    found[at] = {{key, #key + redis.call('HSTRLEN', KEYS[2], key)}}
end
return found
"""
_TLS_OPTIONS = {"ssl_ca": "ssl_ca_certs", "ssl_cert": "ssl_certfile", "ssl_key": "ssl_keyfile"}
_HEARTBEAT_S = 0.5
_SILENCE_S = 3.0  # The lock's holder counts as dead after this much longer than a call may take.

log = logging.getLogger("ppmq")


class Database:
    faults: ClassVar[tuple[type[Exception], ...]] = (redis.RedisError, OSError, UnicodeError)

    def __init__(self, url: StoreUrl) -> None:
        self.url = url
        self._keys = [f"{url.prefix}:{name}" for name in ("fence", "values", "keys")]
        # We use bare connections, since the driver's client would reconnect and retry unasked.
        self._connection, self._locker = _connection(url), _connection(url)
        self._lock_channel, self._heartbeat_channel = (
            f"{url.prefix}:{int(url.database or 0)}:{name}" for name in ("in-use", "alive")
        )
        self._allows_config = True
        self._heartbeat_s: float | None = None  # The next heartbeat is due then, if the store is ours.

    def connect(self) -> None:
        self._connection.connect()

    def lock(self) -> bool:
        """Take the lock by subscribing to a channel.

        Unlike a key, a subscription ends with its connection.
        """
        self._subscribe(self._lock_channel)
        if self._ask("PUBSUB", "NUMSUB", self._lock_channel)[1] == 1:
            self._heartbeat_s = 0.0
            return True
        self._locker.disconnect()
        return False

    def break_lock(self) -> bool:
        """Listen for the holder's heartbeat, since Redis keeps a dead host's connection for five minutes."""
        self._subscribe(self._heartbeat_channel)
        is_alive = self._locker.can_read(self.url.timeout_s + _SILENCE_S)
        self._locker.disconnect()
        if is_alive:
            return False
        self._subscribe(self._lock_channel)
        self._heartbeat_s = 0.0
        return True

    def prepare(self) -> None:
        if refusal := self.capacity().refusal:
            raise StoreUnusable(refusal)
        lost_bytes, rebuilt = self._run(_PREPARE)
        if lost_bytes:
            log.error("%s has lost all %d bytes of the store; starting empty", self.url, lost_bytes)
        elif rebuilt:
            log.warning("%s had lost the store's fence or index; rebuilt from the values", self.url)

    def weaknesses(self) -> list[str]:
        names = None
        if self._allows_config:
            with suppress(redis.ResponseError):
                names = self._ask("CONFIG", "GET", "*append*")
        if names is None:
            self._allows_config = False  # Asking every second would fill the server's ACL log.
            return ["it does not allow CONFIG GET, so appendonly and appendfsync are unknown"]
        found = {name.decode(): value.decode() for name, value in zip(names[::2], names[1::2], strict=True)}
        safe = {"appendonly": "yes", "appendfsync": "always", "no-appendfsync-on-rewrite": "no"}
        return [
            f"{name} is {found.get(name)}, not {safe[name]}" for name in safe if found.get(name) != safe[name]
        ]

    def fence(self) -> Fence | None:
        holder, commits, size_bytes = self._run(_FENCE)
        return None if holder is None else Fence(holder.decode(), int(commits), int(size_bytes))

    def claim(self, earlier_holder: str, holder: str) -> bool:
        self._heartbeat_s = 0.0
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
        connection = self._connection
        commands = [("HMGET", self._keys[1], *keys), ("EVAL", _INTACT, len(self._keys), *self._keys)]
        connection.send_packed_command(connection.pack_commands(commands))
        found, _ = connection.read_response(), connection.read_response()
        return list(found)

    def capacity(self) -> Capacity:
        lines = self._ask("INFO", "memory").decode().splitlines()
        memory = dict(line.split(":", 1) for line in lines if ":" in line)
        limit_bytes, policy = int(memory.get("maxmemory", 0)), memory.get("maxmemory_policy", "")
        return Capacity(
            max(0, limit_bytes - int(memory["used_memory"])) if limit_bytes else None,
            f"{self.url} may evict messages: set maxmemory-policy noeviction, not {policy}"
            if policy.startswith("allkeys")
            else None,
        )

    def close(self) -> None:
        self._heartbeat_s = None
        self._connection.disconnect()
        self._locker.disconnect()

    def _subscribe(self, channel: str) -> None:
        self._locker.send_command("SUBSCRIBE", channel)
        self._locker.read_response()

    def _run(self, script: str, *arguments: object) -> Any:
        return self._ask("EVAL", script, len(self._keys), *self._keys, *arguments)

    def _ask(self, *words: object) -> Any:
        if self._heartbeat_s is not None and monotonic() >= self._heartbeat_s:
            self._heartbeat_s = monotonic() + _HEARTBEAT_S
            with suppress(redis.ResponseError):  # A user who may not PUBLISH is still guarded by the fence.
                self._ask("PUBLISH", self._heartbeat_channel, "")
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
