"""Tests a real daemon on a remote store, while things go wrong."""

import asyncio
import json
import re
import shutil
import signal
import subprocess
from contextlib import closing
from http.client import HTTPConnection

import pytest

from ppmq.config.store_url import resolve
from ppmq.daemon.engine_loop import EngineLoop
from ppmq.storage.interface import StoreTaken
from ppmq.storage.opening import open_store
from tests.engine.harness import EngineHarness, one_queue
from tests.relay import Relay
from tests.rig import PATIENCE_S, PPMQ, eventually, payloads, unused_port
from tests.servers import PASSWORD, REMOTE, Redis, server, store_settings


def health(port):
    with closing(HTTPConnection("127.0.0.1", port, timeout=PATIENCE_S)) as connection:
        connection.request("GET", "/healthz")
        response = connection.getresponse()
        return response.status, response.read().decode()


def published(peer, payload):
    return eventually(lambda: (reply := peer.publish(payload))["ok"] and reply)


@pytest.mark.parametrize("kind", REMOTE)
def test_the_daemon_says_that_its_database_is_away_and_recovers(kind, serve, monkeypatch):
    monkeypatch.setenv("DB_PASSWORD", PASSWORD)
    with closing(Relay(server(kind).port)) as relay:
        url, port = relay.carry(server(kind).url()).replace(PASSWORD, "${DB_PASSWORD}"), unused_port()
        daemon = serve(Store=url, Http={"Listen": f"127.0.0.1:{port}"}, Anonymous={"Monitor": True})
        peer, worker = daemon.connect(), daemon.connect().subscribe()
        epoch = peer.publish("before")["epoch"]
        assert payloads(worker.take()) == ["before"]
        relay.refusing = True
        relay.cut()
        eventually(lambda: health(port)[0] == 503)  # The daemon notices even without a publish.
        assert peer.publish("during")["error"]["code"] == "unavailable"
        assert f"127.0.0.1:{relay.port}" in (reason := health(port)[1])
        relay.refusing = False
        assert published(peer, "after")["epoch"] == epoch
        assert (payloads(worker.drain()), health(port)[0]) == (["before", "after"], 200)
        assert PASSWORD not in daemon.log() + reason + json.dumps(peer.ok(command="STATS"))
        assert daemon.restart().counts()["acked"] == 2


def test_a_second_daemon_is_refused_and_a_replaced_one_exits(serve, tmp_path):
    settings = store_settings("postgresql", tmp_path)
    daemon = serve(Store=settings.store)
    second = subprocess.run(
        [*PPMQ, "serve"], env=daemon.env, capture_output=True, text=True, timeout=PATIENCE_S
    )
    assert (second.returncode, "in use by another ppmq daemon" in second.stderr) == (1, True)
    assert daemon.connect().publish("confirmed")["ok"]
    daemon.process.send_signal(signal.SIGSTOP)
    with closing(open_store(settings, take_over=True)) as store:
        daemon.process.send_signal(signal.SIGCONT)
        assert daemon.process.wait(PATIENCE_S) == 1
        assert "has taken over" in daemon.log()
        assert EngineHarness(one_queue(), store).counts() == {"ready": 1}


def test_a_database_that_comes_back_older_is_reported_and_gets_new_epochs(serve, tmp_path):
    with closing(Redis()) as redis:
        daemon = serve(Store=redis.start().url())
        peer = daemon.connect()
        epoch = peer.publish("kept")["epoch"]
        shutil.copytree(redis.data, tmp_path / "earlier")
        peer.publish("lost")
        redis.stop()
        shutil.copytree(tmp_path / "earlier", redis.data, dirs_exist_ok=True)
        redis.start()
        reply = published(peer, "later")
        assert (reply["offsets"], reply["epoch"] != epoch) == ([2], True)
        assert "every topic gets a new epoch" in daemon.log()
        assert daemon.restart().connect().publish("last")["epoch"] == reply["epoch"]
        assert payloads(daemon.connect().subscribe().drain()) == ["kept", "later", "last"]


def test_messages_that_redis_evicts_are_reported(serve):
    with closing(Redis()) as redis:
        daemon = serve(Store=redis.start().url())
        assert daemon.connect().publish(*["x" * 10_000] * 200)["ok"]
        with closing(redis.driver.Database(resolve(redis.address()))) as admin:
            admin._ask("CONFIG", "SET", "maxmemory-policy", "allkeys-lru", "maxmemory", "2mb")
        assert daemon.process.wait(PATIENCE_S) == 1
        assert re.search(r"evicted or lost the key|fence is gone", daemon.log())
        assert "set maxmemory-policy noeviction" in daemon.log()


def test_the_verbs_move_a_backlog_from_one_database_to_another(serve, tmp_path):
    daemon, copy = serve(Store=server("mysql").url()), str(tmp_path / "copy")
    daemon.connect().publish("a", "b")
    assert daemon.run("backup", copy).returncode == 0
    daemon.stop()
    daemon.settings["Store"] = server("postgresql").url()
    daemon.write_config()
    output = daemon.run("restore", copy).stdout + daemon.run("verify").stdout
    assert (b"is sound" in output, PASSWORD.encode() in output) == (True, False)
    assert payloads(daemon.start().connect().subscribe().drain()) == ["a", "b"]


def test_a_node_has_an_engine_only_between_taking_up_a_store_and_losing_or_leaving_it(tmp_path):
    settings = store_settings("redis", tmp_path)

    async def lead_twice():
        failures = asyncio.Queue()
        engine_loop = EngineLoop(None, one_queue(), EngineHarness(one_queue()), failures.put_nowait)
        assert (engine_loop.engine, engine_loop.unavailable_reason) == (None, "no store is open")
        with closing(open_store(settings)) as first:
            engine_loop.attach_store(first)
            with closing(open_store(settings, take_over=True)):
                assert isinstance(await failures.get(), StoreTaken)
            assert engine_loop.engine is None
        with closing(open_store(settings, take_over=True)) as second:
            engine_loop.attach_store(second)
            assert (engine_loop.engine is not None, engine_loop.unavailable_reason) == (True, None)
            engine_loop.detach_store("another node leads")
        await asyncio.sleep(0)
        assert (engine_loop.engine, engine_loop.unavailable_reason) == (None, "another node leads")
        engine_loop.close()

    asyncio.run(lead_twice())
