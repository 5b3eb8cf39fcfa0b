import math
import time
from datetime import datetime

import pytest

from tests.rig import eventually
from tests.worker_harness import dead_letters, until, waiting


def minutes_until_due(daemon, count):
    until(daemon, delayed=count)
    due = {message["Offset"]: datetime.fromisoformat(message["Due"]) for message in waiting(daemon)}
    return [math.ceil((due[offset].timestamp() - time.time()) / 60) for offset in sorted(due)]


@pytest.mark.parametrize("kind", ["def", "async def"])
def test_a_raising_handler_is_retried_until_max_attempts_and_the_log_has_no_payload(serve, workers, kind):
    daemon = serve(topic={"MaxAttempts": 3, "RetryDelays": ["10ms"]})
    workers.write(f"""
        @ppmq.Worker("t", "s")
        {kind} handle(job):
            note(job.attempt)
            int(job.payload)
    """)
    daemon.connect().publish({"Payload": "s3cret", "Key": "s3cret"})
    worker = workers.start(daemon)
    until(daemon, dead=1)
    workers.stop(worker)
    assert workers.notes() == [[1], [2], [3]]
    assert dead_letters(daemon)[0]["Reason"].startswith("ValueError: invalid literal")
    assert "message 1 of 't' failed in attempt 2: ValueError" in workers.log()
    assert "int(job.payload)" in workers.log()
    assert "s3cret" not in workers.log() + daemon.log()


def test_the_delay_is_the_handlers_else_the_topics(serve, workers):
    daemon = serve(topic={"RetryDelays": ["10m"]})
    workers.write('handle = ppmq.Worker("t", "s")(lambda job: exec("raise " + job.payload))')
    daemon.connect().publish("ppmq.Retry('1h')", "RuntimeError", "ppmq.Retry", "SystemExit(0)")
    workers.start(daemon)
    assert minutes_until_due(daemon, 4) == [60, 10, 10, 10]


def test_a_retry_function_comes_between_the_two_unless_it_fails(serve, workers):
    daemon = serve(topic={"RetryDelays": ["10m"]})
    workers.write("""
        answers = iter(["1200 * attempt", "'soon'", "1 / 0", "1e12", "None"])
        @ppmq.Worker("t", "s", retry=lambda attempt: eval(next(answers)))
        def handle(job):
            raise eval(job.payload)
    """)
    daemon.connect().publish(*["RuntimeError"] * 4, "ppmq.Retry('1h')")
    workers.start(daemon)
    assert minutes_until_due(daemon, 5) == [20, 10, 10, 10, 60]


def test_the_retry_function_may_give_up(serve, workers):
    daemon = serve()
    workers.write("""
        @ppmq.Worker("t", "s", retry=lambda attempt: 0.01 if attempt < 3 else None)
        def handle(job):
            note(job.attempt)
            raise OSError("no route \\udcff")
    """)
    daemon.connect().publish("a")
    workers.start(daemon)
    until(daemon, dead=1)
    assert workers.notes() == [[1], [2], [3]]
    assert dead_letters(daemon)[0]["Reason"] == "OSError: no route \\udcff"


def test_a_rejected_message_is_dead_at_once_with_its_reason(serve, workers):
    daemon = serve()
    workers.write("""
        @ppmq.Worker("t", "s", retry=lambda attempt: 0)
        def handle(job):
            raise ppmq.Reject(f"no such user: {job.payload}")
    """)
    daemon.connect().publish("s3cret")
    workers.start(daemon)
    assert eventually(lambda: dead_letters(daemon))[0]["Reason"] == "no such user: s3cret"
    assert "given up in attempt 1" in workers.log()
    assert "s3cret" not in workers.log()


def test_a_failing_handler_does_not_spin_on_a_topic_without_retry_delays(serve, workers):
    daemon = serve()
    workers.write("""
        @ppmq.Worker("t", "s")
        def handle(job):
            note(time.time())
            raise RuntimeError
    """)
    daemon.connect().publish("a")
    workers.start(daemon)
    (first,), (second,) = workers.notes(2)[:2]
    assert second - first > 0.9
