"""Celery's result backend. A caller that waits is pushed each change of state."""

import math
import threading
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import cached_property
from itertools import chain
from time import monotonic
from typing import Any
from urllib.parse import quote_from_bytes

from celery import exceptions, maybe_signature, states
from celery.backends.base import KeyValueStoreBackend
from celery.result import GroupResult, ResultSet, allow_join_result
from celery.utils.functional import _regen

from ppmq.celery.chords import Chord
from ppmq.celery.envelope import idempotency_scope
from ppmq.celery.link import TIMEOUT_SECONDS
from ppmq.celery.results import Results, results_at
from ppmq.celery.topology import log
from ppmq.celery.urls import endpoint_of, masked
from ppmq.celery.values import value
from ppmq.client.errors import Unavailable
from ppmq.client.messages import payload_of
from ppmq.protocol.errors import Code, Refused

Meta = dict[str, Any]  # This is what Celery stores of a task.
Stored = str | bytes


class _Watched(threading.local):
    """While a thread waits, this has the values that it watches, so that Celery can read them locally."""

    def __init__(self) -> None:
        self.values: dict[str, Stored | None] = {}


class Backend(KeyValueStoreBackend):
    supports_autoexpire = True
    supports_native_join = True

    def __init__(self, app: Any, url: str | None = None, **options: Any) -> None:
        super().__init__(app=app, url=url or "ppmq://", **options)
        self._watched = _Watched()

    def __reduce__(self, args: tuple[Any, ...] = (), kwargs: Meta | None = None) -> Any:
        return super().__reduce__(args, {**(kwargs or {}), "url": self.url, "expires": self.expires})

    @cached_property
    def _results(self) -> Results:
        timeout = self.app.conf.get("result_backend_transport_options", {}).get("timeout", TIMEOUT_SECONDS)
        return results_at(endpoint_of(self.url.split(";")), float(timeout))

    def as_uri(self, include_password: bool = False) -> str:
        return str(self.url) if include_password else masked(self.url)

    def exception_safe_to_retry(self, exc: Exception) -> bool:
        return isinstance(exc, Unavailable)

    # Celery keeps results and groups by these methods.

    def get(self, key: bytes) -> Stored | None:
        route_key, watched = _route_key(key), self._watched.values
        return watched[route_key] if route_key in watched else self.mget([key])[0]

    def mget(self, keys: Iterable[bytes]) -> list[Stored | None]:
        route_keys = list(map(_route_key, keys))
        found = self._results.read(route_keys)
        return [payload_of(found[key]) if key in found else None for key in route_keys]

    def set(self, key: bytes, stored: Stored) -> None:
        try:
            self._results.write([value(_route_key(key), stored, self.expires)])
        except Refused as refusal:
            if refusal.code != Code.TOO_LARGE:
                raise
            raise exceptions.BackendStoreError(refusal.message) from None

    def delete(self, key: bytes) -> None:
        self.set(key, "")

    # Callers wait by these methods.

    def wait_for_pending(
        self,
        result: Any,
        timeout: float | None = None,
        interval: float | None = 0.5,
        on_message: Callable[[Meta], object] | None = None,
        on_interval: Callable[[], object] | None = None,
        callback: Callable[..., object] | None = None,
        propagate: bool = True,
        **_: object,
    ) -> Any:
        self._ensure_not_eager()
        # Celery's `on_interval` looks whether an earlier task of the chain has failed.
        earlier = [task.id for parent in result._parents() for task in _tasks_in(parent)]
        for _task_id, meta in self._await([result.id], earlier, timeout, interval, on_message, on_interval):
            result._maybe_set_cache(meta)
        return result.maybe_throw(propagate=propagate, callback=callback)

    def wait_for(
        self,
        task_id: str,
        timeout: float | None = None,
        interval: float | None = 0.5,
        no_ack: bool = True,
        on_interval: Callable[[], object] | None = None,
    ) -> Meta:
        [(_, meta)] = self._await([task_id], (), timeout, interval, None, on_interval)
        return meta

    def iter_native(
        self, result: Any, on_message: Callable[[Meta], object] | None = None, **waiting: Any
    ) -> Iterator[tuple[str, Any]]:
        """Yield a group's members as they end. Celery's own would wait for nested groups with no timeout.

        If an earlier task of the chain fails, the members never run, and they end with its error.
        """
        self._ensure_not_eager()
        members, missing = list(result.results), dict[int, int]()  # `missing` is keyed by a member's index.
        places: dict[str, list[tuple[int, Any]]] = defaultdict(list)  # The keys are the ids of tasks.
        for index, member in enumerate(members):
            for task in _tasks_in(member):
                places[task.id].append((index, task))
                missing[index] = missing.get(index, 0) + 1
            if index not in missing:
                yield member.id, member.results
        ended = {task.id: task._cache for (_, task), *_ in places.values() if task._cache}
        awaited = (places.keys() - ended.keys()) | set(_earlier_in_chain(result))

        def tell(meta: Meta) -> None:
            if on_message and meta.get("task_id") in places:
                on_message(meta)

        outcomes = chain(ended.items(), self.get_many(awaited, on_message=tell, **waiting))
        while missing and (outcome := next(outcomes, None)):
            task_id, meta = outcome
            has_failed = meta["status"] in states.PROPAGATE_STATES
            if has_failed and task_id not in places:
                yield from ((members[index].id, meta) for index in missing)
                return
            for index, task in places.get(task_id, ()):
                task._maybe_set_cache(meta)
                if index in missing:
                    missing[index] -= 1
                    if not missing[index] or has_failed:
                        del missing[index]
                        member = members[index]
                        yield member.id, meta if member is task else member.results

    def get_many(
        self,
        task_ids: Iterable[str],
        timeout: float | None = None,
        interval: float | None = 0.5,
        no_ack: bool = True,
        on_message: Callable[[Meta], object] | None = None,
        on_interval: Callable[[], object] | None = None,
        max_iterations: int | None = None,
        READY_STATES: Collection[str] = states.READY_STATES,
    ) -> Iterator[tuple[str, Meta]]:
        if max_iterations:  # This caller asks to poll.
            polling = (timeout, interval, no_ack, on_message, on_interval, max_iterations, READY_STATES)
            yield from super().get_many(task_ids, *polling)
        else:
            yield from self._await(task_ids, (), timeout, interval, on_message, on_interval, READY_STATES)

    def _await(
        self,
        task_ids: Iterable[str],
        others: Iterable[str],
        timeout: float | None,
        interval: float | None,
        on_message: Callable[[Meta], object] | None,
        on_interval: Callable[[], object] | None,
        ready_states: Collection[str] = states.READY_STATES,
    ) -> Iterator[tuple[str, Meta]]:
        """Yield each task as it ends. The `others` are watched too, for `on_interval` to look at."""
        awaited = {self._task_key(task_id): task_id for task_id in task_ids}
        known: dict[str, Stored | None] = dict.fromkeys([*awaited, *map(self._task_key, others)])
        deadline = monotonic() + (timeout or math.inf)
        with self._results.watching(known) as watcher:
            while awaited:
                for change in watcher.changes(min(interval or 0.5, deadline - monotonic())):
                    key = change.route_key or ""
                    known[key] = payload_of(change)
                    if key in awaited:
                        meta = self.decode_result(known[key])
                        if on_message:
                            on_message(meta)
                        if meta["status"] in ready_states:
                            yield awaited.pop(key), meta
                if awaited and on_interval:
                    outer, self._watched.values = self._watched.values, known
                    try:
                        on_interval()
                    finally:
                        self._watched.values = outer
                if awaited and monotonic() >= deadline:
                    raise exceptions.TimeoutError("The operation timed out.")

    def _task_key(self, task_id: str) -> str:
        return _route_key(self.get_key_for_task(task_id))

    # Celery runs chords by these methods.

    def apply_chord(self, header_result_args: tuple[Any, ...], body: Any, **_: object) -> None:
        """Keep a header that has groups within it, whose nesting the parts alone do not show."""
        if not isinstance(header_result_args[1], _regen):  # A generator must not be run to its end here.
            header = self.app.GroupResult(*header_result_args)
            if any(isinstance(part, GroupResult) for part in header.results):
                header.save(backend=self)

    def set_chord_size(self, group_id: str, chord_size: int) -> None:
        self._chord(group_id).set_size(chord_size)

    def add_to_chord(self, group_id: str, result: Any) -> None:
        self._chord(group_id).add(str(result.id))

    def on_chord_part_return(self, request: Any, state: str, result: Any, **_: object) -> None:
        """The part that completes the chord sends its body. If that worker dies, the part's repeat does."""
        if not (request.group and request.id):
            return
        chord, task_id = self._chord(request.group), str(request.id)
        outcome = self.encode([request.group_index, task_id, state, self.encode_result(result, state)])
        if (outcomes := chord.complete(task_id, outcome)) is None:
            return
        body, scope = maybe_signature(request.chord, app=self.app), idempotency_scope.set(chord.run)
        try:
            body.delay(self._header_values(request.group, outcomes))
        except Exception as error:
            failure = error
            if not isinstance(error, exceptions.ChordError):
                failure = exceptions.ChordError(f"Join error: {error!r}")
            log.exception("Chord %r raised: %r", request.group, error)
            self.chord_error_from_stack(body, failure)
        finally:
            idempotency_scope.reset(scope)
        chord.clear()

    def _header_values(self, group_id: str, outcomes: list[Stored]) -> list[Any]:
        if (nested := self.restore_group(group_id, cache=False)) is not None:
            with allow_join_result():
                return list(nested.get(timeout=self.app.conf.result_chord_join_timeout))
        values = []
        # A part that was added while the chord ran has no index, and comes last.
        in_order = sorted(
            map(self.decode, outcomes), key=lambda part: math.inf if part[0] is None else part[0]
        )
        for _, task_id, state, result in in_order:
            if state in states.PROPAGATE_STATES:
                cause = self.exception_to_python(result)
                raise exceptions.ChordError(f"Dependency {task_id} raised {cause!r}") from cause
            values.append(result)
        return values

    def _chord(self, group_id: str) -> Chord:
        return Chord(self._results, _route_key(self.get_key_for_chord(group_id)), self.expires)


def _route_key(key: bytes) -> str:
    return quote_from_bytes(key, safe="@:")


def _tasks_in(result: Any) -> Iterator[Any]:
    """Yield the results of single tasks, from any depth of groups."""
    if isinstance(result, ResultSet):
        for member in result.results:
            yield from _tasks_in(member)
    else:
        yield result


def _earlier_in_chain(result: Any) -> Iterator[str]:
    """Yield the ids of the tasks before a group, back to a chord, which passes its failures on itself."""
    while (result := getattr(result, "parent", None)) is not None and not isinstance(result, ResultSet):
        yield result.id
