"""BACKUP, in the engine."""

from base64 import b64decode

from msgspec import msgpack

from ppmq.engine.core.access import NOTHING
from ppmq.engine.core.snapshots import IDLE_TIMEOUT_NS
from tests.backup.sample import fill, pull, start


def test_the_pages_are_the_store_as_it_was_at_the_start():
    bench = fill(start())
    before, found = bench.stored(), {}
    for page in pull(bench.connect()):
        found.update(msgpack.decode(page))
        bench.admin.ok(command="PURGE", topic="t", subscriber="other")
        bench.publish("meanwhile")
    assert found == before != bench.stored()


def test_it_has_what_the_client_sent_before_it_in_the_same_turn():
    bench = start()
    bench.admin.tell(topic="t", messages=[{"Payload": "pipelined"}])
    assert any(b"pipelined" in page for page in pull(bench.admin))


def test_it_needs_admin():
    assert start().connect(NOTHING).ask(command="BACKUP")["code"] == "denied"


def test_a_page_is_given_once_and_only_to_the_connection_that_began():
    bench = start()
    token = bench.admin.ok(command="BACKUP")["next"]
    assert bench.connect().ask(command="BACKUP", after=token)["code"] == "position_lost"
    assert msgpack.decode(b64decode(bench.admin.ok(command="BACKUP", after=token)["pairs"]))
    assert bench.admin.ask(command="BACKUP", after=token)["code"] == "position_lost"


def test_a_snapshot_is_released_when_its_client_leaves_finishes_or_stalls():
    bench = start()
    stalling, leaving, finishing, last = (bench.connect() for _ in range(4))
    token = stalling.ok(command="BACKUP")["next"]
    leaving.ok(command="BACKUP")
    assert finishing.ask(command="BACKUP")["code"] == "conflict"
    leaving.die()
    assert list(pull(finishing))
    last.ok(command="BACKUP")
    bench.clock.tick(IDLE_TIMEOUT_NS / 1e9)
    bench.settle()
    assert stalling.ask(command="BACKUP", after=token)["code"] == "position_lost"
