"""Tests what every store promises."""

import random
from contextlib import ExitStack

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from ppmq.storage.chunks import CHUNK_BYTES, CHUNK_PAIRS, END, chunks
from ppmq.storage.interface import SnapshotLost
from ppmq.storage.remote.long_keys import HEAD_BYTES
from tests.rig import eventually
from tests.servers import STORES, new_store

tails = st.lists(st.sampled_from([0, 1, 32, 97, 255]), min_size=1, max_size=3).map(bytes)
heads = st.sampled_from([0, 0, HEAD_BYTES - 1, HEAD_BYTES - 1, 5000]).map(lambda length: b"a" * length)
keys = st.builds(bytes.__add__, heads, tails)
batches = st.dictionaries(keys, st.none() | st.binary(max_size=8), max_size=8)
steps = st.tuples(batches, keys, keys, st.integers(0, 6), st.integers(0, 5))


@pytest.fixture(params=STORES)
def open_store(request, tmp_path):
    with ExitStack() as stores:
        yield lambda **limits: stores.enter_context(new_store(request.param, tmp_path, **limits))


@pytest.fixture
def store(open_store):
    return open_store()


def rest_of(snapshot):
    return [pair for chunk in iter(snapshot.read, None) for pair in chunk]


@settings(max_examples=25, suppress_health_check=list(HealthCheck))
@given(st.lists(steps, max_size=10))
def test_a_store_behaves_as_a_sorted_dict(store, script):
    store.write({key: None for key, _ in store.scan(b"", END, 1000)})
    model = {}
    for batch, start, stop, limit, luck in script:
        store.write(batch)
        model = {key: value for key, value in (model | batch).items() if value is not None}
        if luck == 5:
            store.reopen()
        if luck % 2:
            store.prefetch([start, stop, start])
        assert {key: store.get(key) for key in batch} == batch
        assert store.get(start) == model.get(start)
        asked = [*sorted(model), start, stop, *batch]
        assert store.get_many(asked) == list(map(model.get, asked))
        in_range = sorted(pair for pair in model.items() if start <= pair[0] < stop)
        assert store.scan(start, stop, limit) == in_range[:limit]
        assert store.chunk(start, stop) == in_range


def test_a_new_store_is_empty_and_has_room(store):
    assert store.scan(b"", b"\xff\xff", 10) == []
    assert store.no_space_reason(1 << 20) is None
    assert not store.usage().full


def test_an_empty_value_is_not_a_deletion(store):
    store.write({b"sentinel": b""})
    store.reopen()
    assert store.get(b"sentinel") == b""


def test_long_keys_that_differ_only_at_their_end_keep_their_order(store):
    pairs = [(b"k" * 9000 + b"%03d" % number, b"%d" % number) for number in range(600)]
    store.write(dict(pairs))
    store.reopen()
    assert store.scan(b"", END, 3) == pairs[:3]
    assert store.scan(pairs[300][0], pairs[305][0], 9) == pairs[300:305]


def test_a_batch_may_have_a_value_as_large_as_a_frame_and_thousands_of_keys(store):
    batch = {b"%05d" % number: b"v" for number in range(3000)} | {
        b"big": random.Random(1).randbytes(17 << 20)
    }
    store.write(batch)
    store.reopen()
    assert dict(store.scan(b"", END, 4000)) == batch
    store.write({b"big": b"small"})
    store.reopen()
    assert store.get(b"big") == b"small"


def test_a_page_is_bounded_in_pairs_and_in_bytes(store):
    batch = {b"a%04d" % n: b"" for n in range(CHUNK_PAIRS)} | {
        b"b%d" % n: bytes(CHUNK_BYTES) for n in range(3)
    }
    store.write(batch)
    assert [len(chunk) for chunk in chunks(store)] == [CHUNK_PAIRS, 1, 1, 1]


def test_a_snapshot_is_blind_to_later_writes(store):
    luck = random.Random(2)
    before = {b"%04d" % number: luck.randbytes(luck.choice([0, 9, 3000])) for number in range(0, 3000, 2)}
    store.write(before)
    snapshot, seen = store.snapshot(), []
    store.write({key: None for key in before if key >= b"2000"})
    while (chunk := snapshot.read()) is not None:
        seen += chunk
        store.write({b"%04d" % luck.randrange(3000): luck.choice([None, b"later"]) for _ in range(200)})
    assert seen == sorted(before.items())


def test_two_snapshots_each_have_their_own_moment(store):
    store.write({b"k": b"first"})
    first = store.snapshot()
    store.write({b"k": b"second"})
    second = store.snapshot()
    store.write({b"k": None})
    assert (rest_of(first), rest_of(second)) == ([(b"k", b"first")], [(b"k", b"second")])


def test_a_snapshot_does_not_outlive_a_reopening(store):
    snapshot = store.snapshot()
    store.reopen()
    with pytest.raises(SnapshotLost):
        snapshot.read()
    snapshot.close()


def test_max_bytes_refuses_messages_until_some_are_deleted(open_store):
    store = open_store(max_bytes=1_000_000)
    count = 0
    while not (reason := store.no_space_reason(10_000)):
        store.write({b"%04d" % count: bytes(10_000)})
        count += 1
    assert "MaxDiskBytes is 1,000,000" in reason
    assert 95 <= count <= 100
    usage = store.usage()
    assert (usage.full, usage.max_bytes) == (True, 1_000_000)
    assert 950_000 <= usage.bytes <= 1_000_000

    store.write({b"%04d" % number: None for number in range(count)})
    store.reclaim(count * 10_000, True)
    eventually(lambda: not store.reclaim(0, True) or not store.usage().bytes)
    assert not store.usage().full
    assert store.no_space_reason(900_000) is None


def test_a_write_is_never_refused_for_the_limit_which_can_be_raised(open_store):
    store = open_store(max_bytes=1000)
    store.write({b"k": bytes(5000)})
    assert store.no_space_reason(0)
    assert store.get(b"k") == bytes(5000)
    store.set_limits(1_000_000, None)
    store.reopen()
    assert store.no_space_reason(0) is None
