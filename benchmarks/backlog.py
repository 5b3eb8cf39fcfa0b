"""Measures what a large backlog costs in memory, restarts and timers."""

import resource
import threading
import time
from contextlib import closing
from itertools import count as numbers
from random import Random
from statistics import median

from msgspec import json

from benchmarks.rig.processes import (
    running_daemon,
)
from benchmarks.rig.run import main
from benchmarks.rig.usage import (
    MIB,
    cpu_ns,
    private_bytes,
)
from ppmq.bench.daemon import KEYED_TOPIC, keyed
from ppmq.bench.workloads import BATCH, drain, fill, payloads

MILLION = 1_000_000


def publish(daemon, count):
    """Returns the seconds that it took, and the most private memory that was seen."""
    spent_s = peak_bytes = 0
    with closing(daemon.publisher()) as line:
        for first in range(0, count, 20_000):
            requests = [line.request(payloads(BATCH)) for _ in range(min(20_000, count - first) // BATCH)]
            start_s = time.perf_counter()
            fill(line, requests)
            spent_s += time.perf_counter() - start_s
            peak_bytes = max(peak_bytes, private_bytes(daemon.pid))
    return spent_s, peak_bytes


def counts(daemon):
    with closing(daemon.publisher()) as line:
        line.sock.sendall(b'{"id":1,"command":"STATS"}\n')
        return json.decode(line.read())["topics"]["t"]["subscribers"]["s"]


def restart_s(daemon, ready):
    """From the start of the process, after a kill, until it answers."""
    daemon.kill()
    start_s = time.perf_counter()
    daemon.start()
    assert counts(daemon)["ready"] == ready
    return time.perf_counter() - start_s


def dedupe(run):
    early, count = run.scaled(300_000, BATCH), run.scaled(MILLION, BATCH)
    with running_daemon(KEYED_TOPIC, keyed) as daemon:
        empty_s = restart_s(daemon, 0)
        _, early_bytes = publish(daemon, early)
        buffered_s = restart_s(daemon, early)
        peak_mib = max(early_bytes, publish(daemon, count - early)[1]) / MIB
        full_s = restart_s(daemon, count)
    run.goal(f"a restart on {early:,} dedupe keys: {buffered_s:.2f} s", "under 1", buffered_s < 1)
    run.goal(f"{count:,} dedupe keys: at most {peak_mib:.1f} MiB", "under 48", peak_mib < 48)
    run.goal(
        f"a restart on them: {full_s:.2f} s, {full_s / empty_s:.2f} of an empty one's",
        "under 1 s",
        full_s < 1,
    )


def delayed(run):
    count = run.scaled(MILLION, BATCH)
    with running_daemon(make_message=lambda payload: {"Payload": payload, "Delay": "24h"}) as daemon:
        idle_bytes = private_bytes(daemon.pid)
        publish(daemon, count)
        assert counts(daemon)["delayed"] == count
        time.sleep(3 * run.scale)
        added_mib = (private_bytes(daemon.pid) - idle_bytes) / MIB
        late_s = sorted(lateness_s(daemon, run.scaled(10_000, BATCH)))
    median_s, worst_s = late_s[len(late_s) // 2], late_s[len(late_s) * 99 // 100]
    run.goal(f"{count:,} delayed: {added_mib:.1f} MiB above idle", "under 10", added_mib < 10)
    run.goal(
        f"timers beside them: {median_s * 1e3:.1f} ms late, and 99% within {worst_s * 1e3:.1f}",
        "under 50, and none early",
        worst_s < 0.05 and late_s[0] >= 0,
    )


def lateness_s(daemon, count):
    """Of messages that fall due over 5 s: from the sending plus the delay, to their arrival."""

    def timer(number):
        delay_ms = 500 + int(number) * 7919 % 5000
        return {"Payload": str(time.monotonic() + delay_ms / 1000), "Delay": f"{delay_ms}ms"}

    def send():
        with closing(daemon.publisher()) as line:
            for first in range(0, count, BATCH):
                line.sock.sendall(line.request(range(first, first + BATCH)))
                line.await_confirm(BATCH)

    daemon.make_message = timer
    with closing(daemon.subscriber()) as line:
        threading.Thread(target=send).start()
        while count:
            messages, now_s = json.decode(line.read())["messages"], time.monotonic()
            yield from (now_s - float(message["Payload"]) for message in messages)
            acks = [message["Offset"] for message in messages]
            line.sock.sendall(json.encode({"topic": "t", "subscriber": "s", "acks": acks}) + b"\n")
            count -= len(messages)


def drain_in_turns(daemons, count, turns):
    """Returns the seconds that each daemon took. It gives `count` messages in each turn."""
    spent_s = dict.fromkeys(daemons, 0)
    for daemon in list(daemons) * turns:
        with closing(daemon.subscriber()) as line:
            start_s = time.perf_counter()
            drain(line, count)
            spent_s[daemon] += time.perf_counter() - start_s
    return spent_s


def growth(run):
    """RLIMIT_DATA bounds all private writable mappings, touched or not, so it is the stricter limit.

    The two daemons are drained in turns, since the kernel's cost of a large write to a socket varies with
    the state of the machine's free memory, which filling a large store changes.
    """
    rows, count = [], run.scaled(MILLION, 10 * BATCH)
    with running_daemon() as small, running_daemon() as daemon:
        goals, filled = {daemon: 10 * count, small: count}, {}
        for each, goal in goals.items():
            resource.prlimit(each.pid, resource.RLIMIT_DATA, (64 * MIB, 64 * MIB))
            publish(each, goal - count)
            filled[each] = publish(each, count)
        drained_s = drain_in_turns(goals, count // 10, 5)
        time.sleep(1)  # for their last acks
        for each in (small, daemon):
            spent_s, peak_bytes = filled[each]
            cost_s = spent_s / count + drained_s[each] / (count // 2)
            restarts_s = [restart_s(each, counts(each)["ready"]) for _ in range(run.round_count(5))]
            rows.append((peak_bytes / MIB, median(restarts_s), cost_s * 1e6))
            text = "{:>10,} waiting: {:.1f} MiB, restart {:.2f} s, {:.2f} µs a message"
            print(text.format(goals[each], *rows[-1]))
        time.sleep(idle_s := 10 * run.scale)
        before_ns = cpu_ns(daemon.pid)
        time.sleep(idle_s)
        print(f"idle with them: {(cpu_ns(daemon.pid) - before_ns) / 1e6 / idle_s:.2f} ms of CPU a second")
    ratios = [large / small for small, large in zip(*rows, strict=True)]
    result = "ten times the backlog: {:.2f} of the memory, {:.2f} the restart, {:.2f} the cost"
    is_met = max(ratios) < 1.5 and ratios[-1] < 1.15
    run.goal(result.format(*ratios), "the cost under 1.15, and the others under 1.5", is_met)


def keyed_growth(run):
    count = run.scaled(MILLION, 10 * BATCH)
    costs_s, waiting, sample = [], 0, count // 5
    with running_daemon(KEYED_TOPIC, keyed) as daemon:
        for goal in (count, 10 * count):
            publish(daemon, goal - sample - waiting)
            spent_s, peak_bytes = publish(daemon, sample)
            start_s, waiting = time.perf_counter(), goal - sample
            with closing(daemon.subscriber()) as line:
                drain(line, sample)
            costs_s.append((spent_s + time.perf_counter() - start_s) / sample)
            print(
                f"{goal:>10,} keys waiting: {peak_bytes / MIB:.1f} MiB, {costs_s[-1] * 1e6:.1f} µs a message"
            )
    ratio = costs_s[1] / costs_s[0]
    run.goal(f"ten times the keys: {ratio:.2f} of the cost", "at most 2", ratio <= 2)


def fill_and_drain(topic, make_message, count):
    """Returns the messages a second of draining alone and with publishing, and the most MiB that was seen."""
    with running_daemon(topic, make_message) as daemon:
        fill_s, peak_bytes = publish(daemon, count)
        with closing(daemon.subscriber()) as line:
            start_s, left = time.perf_counter(), count
            while left:
                for _ in range(100):
                    left -= line.take(left) if left else 0
                peak_bytes = max(peak_bytes, private_bytes(daemon.pid))
            drain_s = time.perf_counter() - start_s
    return count / drain_s, count / (fill_s + drain_s), peak_bytes / MIB


def groups(run):
    """Ten messages a group, which are published in turn, in runs, or at random."""
    count, chance = run.scaled(MILLION, BATCH), Random(0)
    layouts = {
        "in turn": lambda number: number % (count // 10),
        "in runs": lambda number: number // 10,
        "at random": lambda _: chance.randrange(count // 10),
    }
    row = "{}: {:,.0f} a second drained, {:,.0f} with publishing, at most {:.1f} MiB"
    keyed_rates = fill_and_drain(KEYED_TOPIC, keyed, count)
    print(row.format("keyed", *keyed_rates))
    for name, group_of in layouts.items():
        order_keys = (f"customer-{group}" for group in map(group_of, numbers()))
        rates = fill_and_drain(
            None, lambda text, keys=order_keys: {"Payload": text, "OrderKey": next(keys)}, count
        )
        print(row.format(f"groups {name}", *rates))
        share = rates[0] / keyed_rates[1]
        run.goal(
            f"  drained at {share:.2f} of the keyed rate", "0.5, under 48 MiB", share >= 0.5 and rates[2] < 48
        )
        print(f"  like for like: {rates[0] / keyed_rates[0]:.2f} and {rates[1] / keyed_rates[1]:.2f}")


def keyed_rate(count, key_count, group_count):
    """Returns the messages a second of publishing under dedupe. Without groups, `group_count` is 0."""
    key_numbers = (number * 7919 % key_count for number in numbers())

    def message(payload):
        number = next(key_numbers)
        group = {"OrderKey": f"customer-{number % group_count}"} if group_count else {}
        return {"Payload": payload, "Key": f"order-{number}", **group}

    with running_daemon(KEYED_TOPIC, message) as daemon:
        spent_s, _ = publish(daemon, count)
        assert counts(daemon)["replaced"] == count - key_count
    return count / spent_s


def keyed_groups(run):
    """Dedupe with and without groups of ten, when every key is new and when each comes twice."""
    count = run.scaled(200_000, BATCH)
    for name, key_count in (("new keys", count), ("each key twice", count // 2)):
        alone, grouped = (keyed_rate(count, key_count, group_count) for group_count in (0, key_count // 10))
        print(f"{name}: {grouped:,.0f} published a second in groups, {grouped / alone:.2f} of dedupe alone")


if __name__ == "__main__":
    main(__doc__, dedupe, delayed, growth, keyed_growth, groups, keyed_groups)
