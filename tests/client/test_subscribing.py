import math
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import pytest

import ppmq
from tests.rig import eventually


def test_a_loop_of_acks_takes_everything_in_order(serve, connect):
    mq, sent, taken = connect(serve().socket), [str(n) for n in range(500)], []
    mq.publish_many("t", sent)
    for message in islice(subscription := mq.subscribe("t", "s"), 500):
        taken.append(message.payload)
        message.ack()
    assert taken == sent
    assert mq.stats()["topics"]["t"]["subscribers"]["s"]["acked"] == 500
    assert subscription.get(timeout=0.05) is None


def test_batches_take_everything_in_order_and_no_more_than_their_limit(serve, connect):
    daemon = serve(subscriber={"BatchSize": 20, "MaxInFlight": 100}, Limits={"FrameMessages": 20})
    mq, sent, batches = connect(daemon.socket), [str(n) for n in range(500)], []
    mq.publish_many("t", sent)
    subscription = mq.subscribe("t", "s")
    while sum(map(len, batches)) < 500:
        batches.append(subscription.get_many(45))
        subscription.ack_many(iter(batches[-1]))
    assert [message.payload for batch in batches for message in batch] == sent
    assert 20 <= max(map(len, batches)) <= 45
    eventually(lambda: daemon.counts()["acked"] == 500)
    assert subscription.get_many(timeout="50ms") == []


@pytest.mark.parametrize("count", [300, 10_500])
def test_a_batch_that_is_longer_than_frame_messages_is_acknowledged(serve, connect, count):
    daemon = serve(subscriber={"BatchSize": count}, Limits={"FrameMessages": 200})
    mq = connect(daemon.socket)
    mq.publish_many("t", ["x"] * count)
    subscription = mq.subscribe("t", "s")
    subscription.ack_many(subscription.get_many(count))
    assert subscription.flush() is True
    assert daemon.counts()["acked"] == count


def test_the_acks_of_many_deliveries_stay_within_a_low_frame_bytes(serve, connect):
    daemon = serve(subscriber={"MaxInFlight": 5000}, Limits={"FrameBytes": "16KiB"})
    mq, taken = connect(daemon.socket), []
    for _ in range(10):
        mq.publish_many("t", ["x"] * 500)
    subscription = mq.subscribe("t", "s")
    while len(taken) < 5000:
        taken += subscription.get_many(5000)
    subscription.ack_many(taken)
    assert subscription.flush() is True
    assert daemon.counts()["acked"] == 5000


def test_a_batch_with_a_stranger_in_it_is_not_acknowledged(serve, connect):
    daemon = serve(subscriber={"BatchSize": 1})
    mq = connect(daemon.socket)
    mq.publish_many("t", ["a", "b"])
    one, other = mq.subscribe("t", "s"), mq.subscribe("t", "s")
    with pytest.raises(ppmq.Refused, match="limit is 0"):
        one.get_many(0)
    with pytest.raises(ppmq.Refused, match="messages of this subscription"):
        one.ack_many(one.get_many() + other.get_many())
    assert mq.stats()["topics"]["t"]["subscribers"]["s"]["in_flight"] == 2


def test_a_batch_that_is_acknowledged_after_a_restart_does_not_come_again(serve, connect):
    daemon = serve()
    mq = connect(daemon.socket)
    mq.publish_many("t", ["a", "b", "c"])
    subscription = mq.subscribe("t", "s")
    batch = subscription.get_many(2)
    eventually(lambda: daemon.counts()["in_flight"] == 3)
    daemon.restart()
    eventually(lambda: daemon.counts()["in_flight"] == 3)
    subscription.ack_many(batch)
    assert [message.payload for message in subscription.get_many()] == ["c"]
    eventually(lambda: daemon.counts()["acked"] == 2)


def test_quick_acks_share_frames_and_the_last_leaves_by_itself(serve, relay):
    daemon = serve(subscriber={"BatchSize": 1000})
    network = relay(daemon)
    with ppmq.connect(network.address) as mq:
        mq.publish_many("t", ["x"] * 1000)
        subscription = mq.subscribe("t", "s")
        for message in islice(subscription, 900):
            message.ack()
        eventually(lambda: daemon.counts()["acked"] == 900)
        assert network.requests.count(b'"acks"') < 300


def test_flushed_acks_survive_a_kill(serve, connect):
    daemon = serve()
    mq = connect(daemon.socket)
    mq.publish_many("t", ["a", "b"])
    subscription = mq.subscribe("t", "s")
    subscription.get().ack()
    assert subscription.flush() is True
    assert daemon.restart().counts()["acked"] == 1
    subscription.get().ack()
    daemon.restart()
    eventually(lambda: daemon.counts()["consumers"] == 1)
    assert subscription.flush() is False


def test_closing_confirms_the_acks_and_hands_back_the_rest_for_free(serve, connect):
    daemon = serve({"MaxAttempts": 1})
    mq = connect(daemon.socket)
    mq.publish_many("t", ["acked", "taken", "unread"])
    with mq.subscribe("t", "s") as subscription:
        subscription.get().ack()
        taken = subscription.get()
    assert list(subscription) == []
    with pytest.raises(ppmq.Closed):
        taken.ack()
    counts = daemon.restart().counts()
    assert (counts["acked"], counts["ready"], counts["dead"]) == (1, 2, 0)


@pytest.mark.parametrize(("failure", "dead"), [(ValueError, ["poison"]), (KeyboardInterrupt, [])])
def test_a_crash_costs_the_taken_message_an_attempt_and_ctrl_c_does_not(serve, connect, failure, dead):
    daemon = serve({"MaxAttempts": 1})
    mq = connect(daemon.socket)
    mq.publish_many("t", ["poison", "unread"])

    def work():
        with connect(daemon.socket) as worker:
            for _ in worker.subscribe("t", "s"):
                raise failure

    with pytest.raises(failure):
        work()
    assert [message.payload for message in mq.dead("t", "s")] == dead
    assert daemon.counts()["ready"] == 2 - len(dead)


def test_a_message_that_crashes_its_batch_takes_no_other_to_the_dead_letters(serve, connect):
    daemon = serve({"MaxAttempts": 2})
    mq = connect(daemon.socket)
    mq.publish_many("t", ["1", "2", "poison", "4", "5"])

    def work():
        with mq.subscribe("t", "s") as subscription:
            while True:
                batch = subscription.get_many(2)
                sum(int(message.payload) for message in batch)
                subscription.ack_many(batch)

    for _ in range(2):
        with pytest.raises(ValueError, match="poison"):
            work()
    assert [(message.payload, message.reason) for message in mq.dead("t", "s")] == [("poison", "ValueError")]
    assert (daemon.counts()["acked"], daemon.counts()["ready"]) == (2, 2)


@pytest.mark.parametrize(("ending", "dead"), [("pass", 0), ("1 / 0", 1)])
def test_a_program_that_closes_nothing_loses_no_ack(serve, ending, dead):
    daemon = serve({"MaxAttempts": 1})
    daemon.connect().publish(*"abcde")
    program = f"""if True:
        import ppmq
        get = ppmq.connect().subscribe("t", "s").get
        get().ack(), get().ack(), get()
        {ending}
    """
    subprocess.run([sys.executable, "-c", program], env=daemon.env, capture_output=True)
    counts = daemon.counts()
    assert (counts["acked"], counts["dead"], counts["ready"]) == (2, dead, 3 - dead)


def test_a_loop_that_was_left_does_not_keep_messages_from_the_next(serve):
    with ppmq.connect(serve().socket) as mq:
        mq.publish_many("t", list("abcd"))
        for expected in "ab":
            for message in mq.subscribe("t", "s"):
                assert message.payload == expected
                message.ack()
                break
        last = mq.subscribe("t", "s").get()
        last.ack()
        assert (last.payload, mq.subscribe("t", "s").get().payload) == ("c", "d")


def test_another_thread_can_end_a_waiting_loop(serve, connect):
    daemon = serve()
    mq = connect(daemon.socket)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(list, mq.subscribe("t", "s"))
        eventually(waiting.running)
        mq.close()
        assert waiting.result() == []
    with pytest.raises(ppmq.Closed):
        mq.publish("t", "x")


def test_a_nack_retries_or_parks(serve, connect):
    mq = connect(serve().socket)
    mq.publish("t", "x")
    subscription = mq.subscribe("t", "s")
    subscription.get().nack(delay=0.01)
    again = subscription.get()
    assert again.attempt == 2
    again.nack(dead=True, reason="hopeless")
    assert [(message.payload, message.reason) for message in mq.dead("t", "s")] == [("x", "hopeless")]


@pytest.mark.parametrize(("topic", "left"), [({"AckRetry": "1m"}, 60), ({}, math.inf)])
def test_extend_says_how_long_is_left(serve, connect, topic, left):
    mq = connect(serve(topic).socket)
    mq.publish("t", "x")
    subscription = mq.subscribe("t", "s")
    message = subscription.get()
    assert (message.extend(), message.extend("1h")) == (left, 3600)
    message.ack()
    assert message.extend() == 0


def test_a_window_of_zero_pauses_also_after_a_restart(serve, connect):
    daemon = serve()
    mq = connect(daemon.socket)
    subscription = mq.subscribe("t", "s")
    subscription.set_max_in_flight(0)
    mq.publish_many("t", list("abc"))
    daemon.restart()
    eventually(lambda: daemon.counts()["consumers"] == 1)
    assert (subscription.get(timeout=0.05), daemon.counts()["in_flight"]) == (None, 0)
    subscription.set_max_in_flight(2)
    assert [subscription.get().payload, subscription.get().payload] == ["a", "b"]
    assert daemon.counts()["in_flight"] == 2


def test_without_a_topic_it_serves_all_of_the_subscribers(serve, connect):
    topics = [{"Name": name, "Subscribers": ["s"]} for name in "ab"]
    daemon = serve(Subscribers=[{"Name": "s"}], Topics=topics)
    mq = connect(daemon.socket)
    for name in "ab":
        mq.publish(name, name)
    with mq.subscribe(None, "s") as subscription:
        for message in [subscription.get(), subscription.get()]:
            assert message.topic == message.payload
            message.ack()
    assert [daemon.counts(name)["acked"] for name in "ab"] == [1, 1]


def test_an_unknown_subscriber_is_refused_at_once(serve, connect):
    with pytest.raises(ppmq.Refused) as refusal:
        connect(serve().socket).subscribe("t", "nobody")
    assert refusal.value.code == "unknown_subscriber"


def test_a_message_that_was_acked_while_the_daemon_was_away_does_not_come_again(serve, connect):
    daemon = serve()
    mq = connect(daemon.socket)
    mq.publish_many("t", ["a", "b"])
    subscription = mq.subscribe("t", "s")
    first, second = subscription.get(), subscription.get()
    daemon.stop()
    second.nack(dead=True)
    first.ack()
    daemon.start()
    assert subscription.get().payload == "b"
    eventually(lambda: daemon.counts()["acked"] == 1)


def test_an_old_ack_does_not_settle_a_new_log_s_message_at_the_same_offset(serve, connect):
    daemon = serve(DataPath="mem")
    mq = connect(daemon.socket)
    mq.publish("t", "old")
    subscription = mq.subscribe("t", "s")
    old = subscription.get()
    daemon.restart()
    mq.publish("t", "new")
    eventually(lambda: daemon.counts()["in_flight"] == 1)
    old.ack()
    subscription.flush()
    new = subscription.get()
    assert (new.payload, new.offset, daemon.counts()["acked"]) == ("new", old.offset, 0)


def test_a_backlog_larger_than_the_read_ahead_waits_in_the_daemon(serve, connect):
    daemon = serve(subscriber={"MaxInFlight": 1000})
    mq = connect(daemon.socket)
    subscription = mq.subscribe("t", "s")
    mq.publish_many("t", ["x" * (1 << 20)] * 48)
    assert daemon.counts()["ready"] > 0
    assert [subscription.get().offset for _ in range(48)] == list(range(1, 49))
