import shutil
import signal
from pathlib import Path

import pytest

from tests.rig import eventually
from tests.worker_harness import until

# The daemon forgets idempotency keys at once here, so that a repeat reaches the worker.
FORGETFUL = {"IdempotencyTTL": 0, "MaxAttempts": 1}
EXAMPLE = Path(__file__).parents[3] / "examples" / "sqlite_claims.py"


def keyed(payload, key="once"):
    return {"Payload": payload, "IdempotencyKey": key}


@pytest.fixture(params=["daemon", "own store"])
def store(request, workers):
    """Return the source text of a store."""
    shutil.copy(EXAMPLE, workers.folder)
    return "None" if request.param == "daemon" else "__import__('sqlite_claims').SqliteClaims('claims.db')"


def test_an_id_is_handled_once_also_after_a_restart_of_daemon_and_worker(serve, workers, store):
    daemon = serve(topic=FORGETFUL)
    workers.write(f"""
        @ppmq.Worker("t", "s", idempotent=ppmq.Idempotent(store={store}))
        def handle(job):
            note(job.payload)
    """)
    daemon.connect().publish(keyed("first"), "no key", "no key")
    worker = workers.start(daemon)
    until(daemon, acked=3)
    workers.stop(worker)
    daemon.restart().connect().publish(keyed("repeat"), keyed("other", "another"))
    workers.start(daemon)
    until(daemon, acked=5)
    assert workers.notes() == [["first"], ["no key"], ["no key"], ["other"]]


def test_an_exception_a_crash_and_a_timeout_each_release_the_id(serve, workers, store):
    daemon = serve(topic=FORGETFUL)
    workers.write(f"""
        @ppmq.Worker("t", "s", timeout=1, idempotent=ppmq.Idempotent(store={store}, lease="1h"))
        def handle(job):
            exec(job.payload)
    """)
    for code in ("raise RuntimeError", "os._exit(1)", "time.sleep(1000)", "note('works')"):
        daemon.connect().publish(keyed(code))
    workers.start(daemon)
    until(daemon, dead=3, acked=1)
    assert workers.notes() == [["works"]]


def test_a_busy_id_outlasts_its_lease_costs_no_attempt_and_holds_up_no_other(serve, workers, store):
    daemon = serve(topic={**FORGETFUL, "AckRetry": "1s"})
    workers.write(f"""
        @ppmq.Worker("t", "s", idempotent=ppmq.Idempotent(store={store}, lease=1))
        def handle(job):
            note(job.payload)
            if job.payload == "slow":
                wait_for("go")
            if job.payload == "other":
                time.sleep(1.5)
    """)
    daemon.connect().publish(keyed("slow"))
    workers.start(daemon)
    workers.notes(1)
    workers.start(daemon)
    daemon.connect().publish(keyed("repeat"), "other")
    until(daemon, acked=1)
    daemon.connect().publish("last")
    until(daemon, acked=2)
    workers.open("go")
    until(daemon, acked=4)
    assert workers.notes() == [["slow"], ["other"], ["last"]]


def test_the_id_of_a_killed_worker_is_free_once_its_lease_runs_out(serve, workers, store):
    daemon = serve(topic={"MaxAttempts": 2})
    workers.write(f"""
        @ppmq.Worker("t", "s", idempotent=ppmq.Idempotent(store={store}, lease=1))
        async def handle(job):
            note(job.attempt)
            await asyncio.sleep(1000 if job.attempt == 1 else 0)
    """)
    daemon.connect().publish("a")
    worker = workers.start(daemon)
    workers.notes(1)
    workers.start(daemon)
    worker.send_signal(signal.SIGKILL)
    until(daemon, acked=1)
    assert workers.notes() == [[1], [2]]


@pytest.mark.parametrize("check", ["def", "async def"])
@pytest.mark.parametrize("handler", ["def", "async def"])
def test_the_second_check_finds_work_that_was_done_but_not_marked(serve, workers, check, handler):
    daemon = serve(topic={"RetryDelays": ["1ms"]})
    workers.write(f"""
        {check} is_done(job):
            return os.path.exists("effect")
        @ppmq.Worker("t", "s", idempotent=ppmq.Idempotent(is_done=is_done))
        {handler} handle(job):
            {"asyncio.run" if handler == "def" else "await"}(asyncio.sleep(0))
            note(job.attempt)
            open("effect", "w").close()
            os._exit(1)
    """)
    daemon.connect().publish("a")
    workers.start(daemon)
    until(daemon, acked=1)
    assert workers.notes() == [[1]]


def test_a_job_that_ends_while_the_daemon_is_down_is_marked_when_it_is_back(serve, workers):
    daemon = serve(topic=FORGETFUL)
    workers.write("""
        @ppmq.Worker("t", "s", idempotent=True)
        def handle(job):
            note(job.payload)
            wait_for("go")
    """)
    daemon.connect().publish(keyed("first"))
    workers.start(daemon)
    workers.notes(1)
    daemon.stop()
    workers.open("go")
    daemon.start().connect().publish(keyed("repeat"))
    until(daemon, acked=2)
    assert workers.notes() == [["first"]]


def test_a_store_that_is_down_costs_no_attempt(serve, workers):
    daemon = serve(topic=FORGETFUL)
    workers.write("""
        class Store:
            async def acquire(self, id, holder, lease_seconds):
                os.stat("up")
                return "acquired"
            def finish(self, id, holder, remember_seconds):
                note("finish", id, remember_seconds)
            def release(self, id, holder):
                note("release")
        once = ppmq.Idempotent(store=Store(), remember="1m")
        handle = ppmq.Worker("t", "s", idempotent=once)(lambda job: 0)
    """)
    daemon.connect().publish(keyed("a"))
    workers.start(daemon)
    eventually(lambda: workers.log().count("the store's acquire failed: FileNotFoundError") > 1)
    workers.open("up")
    until(daemon, acked=1)
    assert workers.notes() == [["finish", "once", 60]]


def test_a_worker_that_waits_for_a_busy_id_stops_and_hands_it_back_for_free(serve, workers):
    daemon = serve(topic=FORGETFUL)
    workers.write('handle = ppmq.Worker("t", "s", idempotent=True)(lambda job: note(job.payload))')
    daemon.connect().ok(command="ACQUIRE", topic="t", subscriber="s", claim="once", holder="x", ttl="1h")
    daemon.connect().publish(keyed("busy"), "free")
    worker = workers.start(daemon)
    until(daemon, acked=1, in_flight=1)
    workers.stop(worker)
    assert workers.notes() == [["free"]]
    assert daemon.counts()["ready"] == 1
