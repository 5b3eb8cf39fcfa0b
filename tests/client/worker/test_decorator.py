import asyncio
import sys

import pytest

import ppmq
from tests.rig import PATIENCE_S
from tests.worker_harness import dead_letters, until


def test_a_decorated_function_stays_callable_without_a_daemon():
    @ppmq.Worker("t")
    def shout(job, mark="!"):
        """This docstring must survive the decorator."""
        return job.payload.upper() + mark

    @ppmq.Worker("t")
    async def size(job):
        return len(job.data)

    assert shout(ppmq.Job("a"), mark="?") == "A?"
    assert (shout.__name__, shout.__doc__) == ("shout", "This docstring must survive the decorator.")
    assert asyncio.run(size(ppmq.Job("\u00e9"))) == 2


async def _runs_in_async_code():
    ppmq.Worker("t")(print).run()


def _yields(job):
    yield


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: ppmq.Worker(print), "needs names"),
        (lambda: ppmq.Worker(None), "needs names"),
        (lambda: ppmq.Worker("t", concurrency=0), "concurrency"),
        (lambda: ppmq.Worker("t", timeout=0), "timeout"),
        (lambda: ppmq.Worker("t", timeout="soon"), "not a duration"),
        (lambda: ppmq.Worker("t", retry=[1, 2]), "function of the attempt"),
        (lambda: ppmq.Worker("t", idempotent="yes"), "idempotent"),
        (lambda: ppmq.Worker("t")(lambda: None), "one argument"),
        (lambda: ppmq.Worker("t")(_yields), "yield"),
        (lambda: ppmq.Idempotent(store={}), "no method acquire"),
        (lambda: ppmq.Idempotent(lease=0), "lease"),
        (lambda: ppmq.Idempotent(remember=1e12), "100 years"),
        (lambda: ppmq.Retry(-1), "not a duration"),
        (lambda: ppmq.Retry(1e12), "100 years"),
        (lambda: asyncio.run(_runs_in_async_code()), "outside async code"),
    ],
)
def test_a_mistake_is_named_where_it_is_made(make, cause):
    with pytest.raises(ppmq.Refused, match=cause):
        make()


def test_a_handler_gets_the_message_as_published_and_returning_acks_it(serve, workers):
    daemon = serve(topic={"Priorities": 2})
    workers.write("""
        @ppmq.Worker("t", "s")
        def handle(job):
            note(repr(job.payload), job.key, job.priority, job.route_key, job.tags, job.attempt, job.id)
            return threading.Lock()
    """)
    with ppmq.connect(daemon.socket) as mq:
        mq.publish("t", "text", key="k", idempotency_key="once")
        epoch = mq.publish("t", b"\xff", key="b", priority=1, route_key="a/b", tags={"x": "y"}).epoch
    assert workers.start(daemon, "--idle", "200ms").wait(PATIENCE_S) == 0
    assert workers.notes() == [
        ["'text'", "k", 0, None, {}, 1, "once"],
        ["b'\\xff'", "b", 1, "a/b", {"x": "y"}, 1, f"t:{epoch}:2"],
    ]
    assert daemon.counts()["acked"] == 2
    assert workers.log() == ""


@pytest.mark.parametrize("kind", ["def", "async def"])
def test_a_large_payload_and_the_handlers_output_get_through(serve, workers, kind):
    daemon = serve()
    workers.write(f"""
        print("loaded")
        @ppmq.Worker("t", "s")
        {kind} handle(job):
            print(len(job.payload))
    """)
    daemon.connect().publish("x" * 5_000_000, "")
    assert workers.start(daemon, "--idle", "500ms").wait(PATIENCE_S) == 0
    assert workers.log().split() == ["loaded", "5000000", "0"]


def test_an_async_function_behind_a_plain_decorator_is_awaited_and_may_reject_in_a_task_group(serve, workers):
    daemon = serve()
    workers.write("""
        async def work(job):
            async with asyncio.TaskGroup():
                await asyncio.sleep(0)
                raise ppmq.Reject("it ran")
        handle = ppmq.Worker("t", "s")(lambda job: work(job))
    """)
    daemon.connect().publish("a")
    workers.start(daemon)
    until(daemon, dead=1)
    assert dead_letters(daemon)[0]["Reason"] == "it ran"


def test_a_script_runs_a_worker_for_all_of_a_subscribers_topics(serve, workers):
    topics = [{"Name": name, "Subscribers": ["s"]} for name in "tu"]
    daemon = serve(Subscribers=[{"Name": "s"}], Topics=topics)
    workers.write("""
        mq = ppmq.connect()
        mq.publish("t", "a")
        @ppmq.Worker(None, "s")
        def handle(job):
            note(job.topic, job.payload)
            if job.topic == "t":
                mq.publish("u", "b")
        signal.signal(signal.SIGTERM, print)
        handle.run(idle=0.3)
        assert signal.getsignal(signal.SIGTERM) is print
    """)
    assert (
        workers.spawn(daemon, [sys.executable, "-W", "error::ResourceWarning", "tasks.py"]).wait(PATIENCE_S)
        == 0
    )
    assert workers.notes() == [["t", "a"], ["u", "b"]]
    assert workers.log() == ""
