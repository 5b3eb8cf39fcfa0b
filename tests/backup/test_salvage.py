"""Salvage keeps every message that is sound, counts the others, and makes a backup that verifies."""

import json
import os
import random
import re
import shutil
import signal
from contextlib import closing
from pathlib import Path

import pytest
from msgspec import structs

from ppmq.backup import file
from ppmq.backup.restoring import restore
from ppmq.backup.salvage.store import salvage
from ppmq.backup.verifying import verify
from ppmq.config.listeners import MqttSettings
from ppmq.config.settings import Binding, Settings
from ppmq.engine.core import keys
from ppmq.storage.chunks import walk
from ppmq.storage.leveldb.journal import sound_batches
from ppmq.storage.leveldb.recovery import recover
from ppmq.storage.memory import MemoryStore
from ppmq.storage.opening import open_store
from ppmq.storage.recovered import RecoveredPairs
from tests.backup import sample
from tests.engine import test_bounds
from tests.engine.harness import EngineHarness, HandClock, one_queue
from tests.rig import payloads
from tests.servers import server
from tests.storage.test_damage import contents, empty, flip, halve, remove, zero

FORMATS = Path(__file__).parents[1] / "formats"
SEEDS = int(os.environ.get("PPMQ_SALVAGE_SEEDS", "30"))
BATCHES, BATCH = 95, 50
PUBLISHED = [f"{number:05}" + "x" * 1000 for number in range(BATCHES * BATCH)]
ACKED = 500


def restored(path):
    """Return a store with the backup in it, after checking that."""
    store = MemoryStore()
    with file.read(path) as backup:
        assert verify(backup).findings == []
        restore(backup, store)
    return store


def salvaged_folder(data, path):
    before = contents(data)
    with recover(data, lambda _: None) as found:
        report = salvage(found, path)
    assert contents(data) == before
    return report, restored(path)


def salvaged_pairs(pairs, path):
    with closing(RecoveredPairs()) as found:
        for key, value in pairs:
            found.add(key, 0, value)
        return salvage(found, path), restored(path)


def waiting(harness, topic="t", subscriber="s"):
    """List the payloads of a queue, dead or not."""
    found = []
    for command in ("PEEK", "DEAD"):
        reply = {"next": None}
        while "next" in reply:
            queue = {"topic": topic, "subscriber": subscriber, "limit": 10_000}
            reply = harness.admin.ok(command=command, after=reply["next"], **queue)
            found += payloads(reply["messages"])
    return found


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    """Make a closed store that has messages in several tables, in LevelDB's log and in the journal."""
    data = tmp_path_factory.mktemp("sound")
    with closing(open_store(Settings("unused.sock", str(data)))) as store:
        harness = EngineHarness(one_queue(), store, HandClock())
        for start in range(0, len(PUBLISHED), BATCH):
            harness.publish(*PUBLISHED[start : start + BATCH])
            if start in (1500, 3000):
                store.reopen()  # This turns LevelDB's log into a table.
            if start == 2000:
                harness.admin.ok(command="PURGE", topic="t", subscriber="s", limit=ACKED)
        harness.engine.commit()  # A daemon does this when it stops.
    (data / "ppmq-store/reserve").write_bytes(b"")
    assert len(list(data.rglob("*.ldb"))) > 1
    return data


@pytest.fixture
def data(sound, tmp_path):
    return shutil.copytree(sound, tmp_path / "data")


def survivors(data, tmp_path):
    report, store = salvaged_folder(data, tmp_path / "saved")
    kept = waiting(EngineHarness(one_queue(), store, HandClock()))
    assert kept == sorted(set(kept) & set(PUBLISHED)), "a message is torn, doubled or out of order"
    return report, [payload for payload in kept if payload >= PUBLISHED[ACKED]]


@pytest.mark.parametrize("seed", range(SEEDS))
def test_a_bit_flipped_at_random_costs_only_its_neighbours_and_they_are_counted(data, tmp_path, seed):
    chance = random.Random(seed)
    path = chance.choice(sorted(data.rglob(("*.ldb", "*.log", "journal")[seed % 3])))
    size_bytes = path.stat().st_size
    # Most of a table is payloads, so half of the flips go to its end, where the other keys and its index are.
    flip(path, chance.randrange(max(0, size_bytes - 6000) if seed % 2 else 0, size_bytes))
    report, kept = survivors(data, tmp_path)
    missing = len(PUBLISHED) - ACKED - len(kept)
    assert (missing <= 2 * BATCH, report.lost["t"]) == (True, missing), report
    assert not missing or path.name in str(report.damage)


@pytest.mark.parametrize("harm", [remove, empty, halve, zero])
@pytest.mark.parametrize(
    "pattern",
    [
        *(f"{folder}/{name}" for folder in ("leveldb", "records") for name in ("CURRENT", "MANIFEST-*")),
        *("format", "last-write", "last-record-write", "journal-end"),
    ],
)
def test_a_file_without_messages_costs_none(data, tmp_path, pattern, harm):
    harm(*data.rglob(pattern))
    report, kept = survivors(data, tmp_path)
    assert (kept, report.lost, report.requeued) == (PUBLISHED[ACKED:], {}, {})


@pytest.mark.parametrize("harm", [remove, halve, zero])
@pytest.mark.parametrize(
    "pattern", ["leveldb/*.ldb", "leveldb/*.log", "records/*.ldb", "records/*.log", "journal"]
)
def test_what_is_outside_a_lost_file_or_its_lost_half_is_saved(data, tmp_path, pattern, harm):
    path = max(data.rglob(pattern))
    harm(path)
    files = contents(data)
    if pattern != "journal":  # It also has what is left of entries that were partly overwritten.
        files[data / "ppmq-store/journal"] = b"".join(sound_batches(files[data / "ppmq-store/journal"]))
    left = b"".join(filter(None, files.values()))
    report, kept = survivors(data, tmp_path)
    assert len(kept) == len(PUBLISHED) - ACKED or path.name in str(report.damage)
    # Only the record that a cut goes through may be there in part.
    found = {text.decode() for text in re.findall(rb'"(\d{5}x{1000})"', left)}
    assert len(found - set(PUBLISHED[:ACKED]) - set(kept)) <= BATCH


def test_a_table_without_its_index_is_searched_past_a_bad_block(data, tmp_path):
    path = max(data.rglob("records/*.ldb"))
    os.truncate(path, path.stat().st_size - 100)
    flip(path, path.stat().st_size // 2)
    report, kept = survivors(data, tmp_path)
    assert 0 < report.lost["t"] == len(PUBLISHED) - ACKED - len(kept) <= BATCH


@pytest.mark.parametrize("is_damaged", [False, True])
def test_records_that_were_written_ahead_before_a_kill_are_saved_once(tmp_path, is_damaged):
    harness = EngineHarness(one_queue(), clock=HandClock())
    harness.admin.ok(command="STATS")
    for payload in "abc":
        harness.publish(payload)
    with closing(RecoveredPairs()) as found:
        found.damage += ["some file is corrupt"] * is_damaged
        for key, value in walk(harness.store):
            found.add(key, 0, value)
        report = salvage(found, tmp_path / "saved")
    assert waiting(EngineHarness(one_queue(), restored(tmp_path / "saved"))) == ["a", "b", "c"]
    assert (report.messages, report.lost, report.requeued.total()) == (3, {}, 3 * is_damaged)


def test_a_sound_store_comes_out_with_the_same_keys_and_messages(tmp_path):
    before = sample.fill(sample.start())
    report, store = salvaged_pairs(walk(before.store), tmp_path / "saved")
    assert (report.lost, report.requeued, report.notes) == ({}, {}, [])
    assert dict(walk(store)).keys() - {keys.SESSIONS_STATE} == dict(walk(before.store)).keys()
    assert waiting(sample.start(store)) == waiting(before)


def test_no_one_key_but_a_record_costs_a_message(tmp_path):
    before = sample.fill(sample.start())
    pairs, queues = dict(walk(before.store)), [("t", "s"), ("t", "other")]
    wanted = [set(waiting(before, *queue)) for queue in queues]
    for lost in [
        key for key in pairs if key.startswith((b"0", b"C", b"D")) and pairs[key] and key[9:10] != keys.DEDUPE
    ]:
        report, store = salvaged_pairs(
            (pair for pair in pairs.items() if pair[0] != lost), tmp_path / "saved"
        )
        after = sample.start(store)
        missing = set().union(*(wanted[n] - set(waiting(after, *queue)) for n, queue in enumerate(queues)))
        if lost[9:10] == keys.RECORDS:
            assert report.lost.total() > 0, lost
            assert len(missing) <= report.lost["t"], lost
        else:
            assert missing == set(), lost


@pytest.mark.parametrize("version", ["1", "2"])
def test_each_format_is_read_and_any_few_keys_may_be_missing(version, tmp_path):
    data = shutil.copytree(FORMATS / version / "data", tmp_path / "data")
    report, store = salvaged_folder(data, tmp_path / "saved")
    assert (report.damage, report.lost, report.notes) == ([], {}, [])
    assert waiting(EngineHarness(one_queue(), store), "jobs") == ["urgent", "old", "", "dead"]
    with file.read(FORMATS / version / "backup") as backup:
        pairs = list(walk(backup))
    for seed in range(SEEDS):
        _, store = salvaged_pairs(
            random.Random(seed).sample(pairs, len(pairs) - 1 - seed % 12), tmp_path / "saved"
        )
        EngineHarness(structs.replace(one_queue(), mqtt=(MqttSettings(":1"),)), store)


def test_a_cursor_and_the_history_read_on_past_a_lost_record(tmp_path):
    settings = one_queue({"History": {"Size": 4}})
    before = EngineHarness(settings)
    before.admin.ok(command="DECLARE", topic="t", cursor="etl")
    for pair in ("ab", "cd", "ef"):
        before.publish(*pair)
    pairs = [pair for pair in walk(before.store) if not pair[0].endswith(keys.RECORDS + keys.u64(3))]
    report, store = salvaged_pairs(pairs, tmp_path / "saved")
    after = EngineHarness(settings, store)
    cursor = after.admin.ok(command="STATS")["topics"]["t"]["cursors"]["etl"]
    read = after.admin.ok(command="READ", topic="t", since={"offset": cursor["offset"]})["messages"]
    assert (payloads(read), waiting(after), cursor["lost"]) == ([*"abef"], [*"abef"], 2)
    assert payloads(after.admin.ok(command="HISTORY", topic="t", limit=9)["messages"]) == [*"ef"]
    assert (report.lost, report.messages) == ({"t": 2}, 4)


@pytest.mark.parametrize("bindings", [(Binding("s", "new"),), ()], ids=["rerouted", "orphaned"])
def test_a_damaged_queue_keeps_the_messages_of_its_earlier_routes(bindings, tmp_path):
    before = EngineHarness(one_queue())
    before.publish("a", "b")
    before.publish("c")
    before.admin.ok(command="PURGE", topic="t", subscriber="s", keys=[3])
    settings = structs.replace(
        before.settings, topics=(structs.replace(before.settings.topics[0], subscribers=bindings),)
    )
    pairs = walk(EngineHarness(settings, before.store).store)
    report, store = salvaged_pairs(
        (pair for pair in pairs if pair[0][9:10] != keys.LANES), tmp_path / "saved"
    )
    assert (waiting(EngineHarness(settings, store)), report.requeued) == (["a", "b"], {"t": 2})


def test_a_lost_queues_messages_join_a_holding_queue_that_is_there_already(tmp_path):
    settings = one_queue(auto_create=True)
    before = EngineHarness(settings)
    before.publish({"Payload": "held", "RouteKey": "c"}, topic="u")
    for name in "ab":
        before.admin.ok(command="BIND", topic="u", subscriber=name, route=name)
    before.publish({"Payload": "for b", "RouteKey": "b"}, topic="u")
    before.publish({"Payload": "for a", "RouteKey": "a"}, topic="u")
    before.admin.ok(command="PURGE", topic="u", subscriber="a")
    entry = max(key for key, value in walk(before.store) if key.startswith(keys.QUEUES) and value)
    report, store = salvaged_pairs(
        (pair for pair in walk(before.store) if pair[0] != entry), tmp_path / "saved"
    )
    after = EngineHarness(settings, store)
    after.admin.ok(command="BIND", topic="u", subscriber="b", route="#")
    assert (waiting(after, "u", "b"), report.requeued) == (["held", "for b"], {"u": 1})


@pytest.mark.parametrize(("count", "is_split"), [(400, False), (700, True)], ids=["one page", "two pages"])
def test_a_fan_out_that_has_lost_a_record_doubles_no_message_without_saying_so(count, is_split, tmp_path):
    before = test_bounds.start(names=test_bounds.NAMES)
    before.admin.tell(topic="t", messages=test_bounds.numbered(count, Delay="1s"))
    before.admin.tell(topic="t", messages=[{"Payload": "x" * 40_000}])
    before.turn()
    assert before.engine.state.catalog.topics["t"].log.state.fan_out[1], "some queues have the first record"
    lost = max(key for key, value in walk(before.store) if key[9:10] == keys.RECORDS and value)
    report, store = salvaged_pairs(
        (pair for pair in walk(before.store) if pair[0] != lost), tmp_path / "saved"
    )
    after = EngineHarness(before.settings, store, HandClock())
    sizes = [len(waiting(after, "t", name)) for name in (test_bounds.NAMES[0], test_bounds.NAMES[-1])]
    assert (report.lost, sizes) == ({"t": 1}, [count + report.requeued["t"], count])
    assert bool(report.requeued) == is_split


def test_the_verbs_name_salvage_and_it_brings_the_daemon_back(serve, tmp_path):
    daemon, saved = serve(), tmp_path / "saved"
    for batch in ("first", "second", "third"):
        daemon.connect().publish(f"the {batch} payload", "its neighbour")
    assert b"in use by another ppmq daemon" in daemon.run("salvage", saved).stderr
    daemon.stop(signal.SIGTERM)
    journal = daemon.folder / "data/ppmq-store/journal"
    flip(journal, journal.read_bytes().index(b"third payload"))
    for verb in ("serve", "verify"):
        assert b"Run `ppmq salvage FILE`" in daemon.run(verb).stderr
    assert json.loads(daemon.run("salvage", saved, "--json").stdout)["lost"] == {"t": 2}
    told = daemon.run("salvage", saved).stdout.decode()
    assert ("Damage: journal is corrupt" in told, "Lost: 2 messages of topic 't'" in told) == (True, True)
    assert "If the damage took acks" in told
    journal.parent.rename(tmp_path / "away")
    daemon.run("restore", saved).check_returncode()
    assert len(daemon.start().connect().subscribe().drain()) == 4


def test_a_remote_store_is_salvaged_too(serve, tmp_path):
    daemon = serve(Store=server("redis").url())
    daemon.connect().publish("a")
    daemon.stop()
    assert json.loads(daemon.run("salvage", tmp_path / "saved", "--json").stdout)["messages"] == 1
