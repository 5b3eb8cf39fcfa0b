"""Turns STATS into Prometheus metrics.

Labels are names and fixed words, never a key, a reason's text or a client.
"""

from collections.abc import Iterator
from typing import Any

from msgspec import json
from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest

from ppmq.protocol.errors import Code
from ppmq.protocol.health import COUNTS, pipelines_in
from ppmq.protocol.times import parse_instant_ns

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "\n": "\\n"})

Stats = dict[str, Any]

_STATES = ("ready", "in_flight", "delayed", "dead")
_ENDS = ("acked", "replaced", "expired")
_DROPS = ("queue_full", "max_bytes", "purged", "dead_ttl")
_CURSORS = 10_000
_PIPELINE_STATES = ("starting", "running", "stopped", "failed", "down")

_HELP = {
    "queue_messages": "Messages that a queue holds, by state.",
    "queue_enqueued_total": "Messages that entered a queue.",
    "queue_acked_total": "Messages that were acknowledged.",
    "queue_replaced_total": "Messages that a newer one with their key replaced.",
    "queue_expired_total": "Messages that expired.",
    "queue_dropped_total": "Messages that were given up, by reason.",
    "queue_failed_total": "Attempts that ended without an ack.",
    "queue_failing": "1 while a queue's recent attempts mostly fail.",
    "queue_dropping": "1 while a queue has lately dropped messages for lack of room.",
    "queue_oldest_age_seconds": "Time since the oldest ready or in-flight message was published, or 0.",
    "queue_workers": "Connections that a queue delivers to.",
    "queue_max_messages": "The topic's MaxQueued.",
    "queue_extended_messages": "Messages in flight whose workers keep extending them.",
    "queue_throttled": "1 while a queue has used up its Rate.",
    "queue_paused": "1 while a queue is paused.",
    "queue_orphaned": "1 while a queue has left the config.",
    "topic_published_total": "Messages that were published to a topic.",
    "topic_size_bytes": "The size of a topic's log.",
    "topic_max_bytes": "The topic's MaxBytes.",
    "topic_retained_messages": "Addresses of a topic that have a current value.",
    "cursor_lag_messages": "Messages that a cursor or pipeline has yet to release.",
    "cursor_lost_total": "Messages that MaxBytes dropped ahead of a cursor.",
    "pipeline_state": "1 for the state that a pipeline is in, and 0 for the others.",
    "pipeline_lag_messages": "Messages of all its topics that a pipeline has yet to finish.",
    "pipeline_last_batch_timestamp_seconds": "When a pipeline last finished a batch.",
    "pipeline_read_total": "Messages that a pipeline's process has read.",
    "pipeline_written_total": "Rows that a pipeline's process has written.",
    "pipeline_malformed_total": "Messages that a pipeline's process has rejected or dropped.",
    "pipeline_late_total": "Rows that a pipeline's process has dropped as behind the watermark.",
    "pipeline_failures_total": "Failures of a pipeline in its process.",
    "subscriber_down": "1 while a subscriber's Socket cannot be dialled.",
    "topics": "Topics.",
    "topics_omitted": "Topics without subscribers that have no metrics, to bound the labels.",
    "connections": "Open connections that speak frames.",
    "max_connections": "Limits.Connections.",
    "watches": "Live watches.",
    "schedules": "Schedules, from the config and made at run time.",
    "schedules_failing": "Schedules whose tick cannot be published.",
    "transactions": "Undecided transactions, by state.",
    "refused_frames_total": "Frames that were refused, by error code.",
    "buffered_bytes": "Input and output that connections hold.",
    "max_buffered_bytes": "Limits.BufferedBytes.",
    "memory_bytes": "The daemon's private resident memory.",
    "disk_used_bytes": "The size of the store.",
    "disk_max_bytes": "MaxDiskBytes.",
    "disk_free_bytes": "Free space on the store's file system.",
    "disk_full": "1 while publishes are refused for lack of disk.",
    "cluster_leader": "1 on the node that leads.",
    "cluster_serving": "1 while this node's clients are served.",
    "cluster_nodes": "Live nodes, as this one last heard from etcd.",
    "cluster_etcd_up": "1 while etcd answers this node, and has room.",
    "cluster_relayed_connections": "Clients that this node relays, or holds until there is a leader.",
    "mqtt_sessions": "MQTT sessions, connected or not.",
    "mqtt_connections": "MQTT sessions that are connected.",
    "mqtt_queued_messages": "Messages that MQTT sessions hold.",
    "mqtt_size_bytes": "The size of what MQTT sessions hold.",
    "mqtt_dropped_total": "Messages that MQTT sessions gave up, by reason.",
}

Sample = tuple[str, dict[str, str], float | None]


def render(stats: bytes) -> bytes:
    """Return the body of /metrics. This touches no state of the daemon, so it may run in a thread.

    The library's collectors would make objects of every sample, which take 100 MiB for 10,000 queues.
    """
    families: dict[str, bytearray] = {}
    for name, labels, value in _samples(json.decode(stats)):
        if value is not None:
            if name not in families:
                families[name] = bytearray(_heading(name))
            families[name] += _line(name, labels, value)
    registry = CollectorRegistry()
    ProcessCollector(registry=registry)
    return b"".join([*families.values(), generate_latest(registry)])


def _heading(name: str) -> bytes:
    kind = "counter" if name.endswith("_total") else "gauge"
    return f"# HELP ppmq_{name} {_HELP[name]}\n# TYPE ppmq_{name} {kind}\n".encode()


def _line(name: str, labels: dict[str, str], value: float) -> bytes:
    pairs = ",".join(f'{key}="{text.translate(_ESCAPES)}"' for key, text in sorted(labels.items()))
    series = f"{name}{{{pairs}}}" if pairs else name
    return f"ppmq_{series} {float(value)}\n".encode()


def _samples(stats: Stats) -> Iterator[Sample]:
    """Yield every sample.

    A follower has only the cluster's, so that a sum over all nodes counts each queue once.
    """
    if cluster := stats.get("cluster"):
        yield "cluster_leader", {}, cluster["leads"]
        yield "cluster_serving", {}, cluster["serves"]
        yield "cluster_nodes", {}, len(cluster["nodes"])
        yield "cluster_etcd_up", {}, not cluster["etcd_trouble"]
        yield "cluster_relayed_connections", {}, cluster["relaying"]
    if "topics" in stats:
        yield from _of_daemon(stats)
        yield from _of_topics(stats["topics"])
        yield from _of_pipelines(stats["topics"])


def _of_daemon(stats: Stats) -> Iterator[Sample]:
    disk, mqtt = stats["disk"], stats.get("mqtt", {})
    plain = {
        "topics": stats["topic_count"],
        "topics_omitted": max(0, stats["topic_count"] - len(stats["topics"])),
        **{name: stats[name] for name in ("connections", "max_connections", "watches", "memory_bytes")},
        "schedules": stats["schedule_count"],
        "schedules_failing": stats["schedules_failing"],
        "buffered_bytes": stats["buffers"]["bytes"],
        "max_buffered_bytes": stats["buffers"]["max_bytes"],
        "disk_used_bytes": disk["bytes"],
        **{f"disk_{name}": disk[name] for name in ("max_bytes", "free_bytes", "full")},
        "mqtt_sessions": mqtt.get("sessions"),
        "mqtt_connections": mqtt.get("connected"),
        "mqtt_queued_messages": mqtt.get("queued"),
        "mqtt_size_bytes": mqtt.get("bytes"),
    }
    yield from ((name, {}, value) for name, value in plain.items())
    yield from (("transactions", {"state": state}, count) for state, count in stats["transactions"].items())
    yield from (("refused_frames_total", {"code": c.value}, stats["refused"].get(c.value, 0)) for c in Code)
    for reason, count in ({"queue_full": 0} | mqtt["drops"] if mqtt else {}).items():
        yield "mqtt_dropped_total", {"reason": reason}, count
    for name, link in stats["pushed"].items():
        yield "subscriber_down", {"subscriber": name}, bool(link["error"])


def _of_topics(topics: Stats) -> Iterator[Sample]:
    cursors = 0
    for name, topic in topics.items():
        labels = {"topic": name}
        yield "topic_published_total", labels, topic["offset"]
        yield "topic_size_bytes", labels, topic["bytes"]
        yield "topic_max_bytes", labels, topic["max_bytes"]
        yield "topic_retained_messages", labels, topic["retained"]
        for subscriber, queue in topic["subscribers"].items():
            yield from _of_queue(labels | {"subscriber": subscriber}, queue)
        for cursor_name, cursor in topic["cursors"].items():
            if (cursors := cursors + 1) <= _CURSORS or cursor["pipeline"]:
                yield "cursor_lag_messages", labels | {"cursor": cursor_name}, cursor["lag"]
                yield "cursor_lost_total", labels | {"cursor": cursor_name}, cursor["lost"]


def _of_pipelines(topics: Stats) -> Iterator[Sample]:
    for name, health in pipelines_in(topics).items():
        labels = {"pipeline": name}
        yield from (("pipeline_state", labels | {"state": s}, health["state"] == s) for s in _PIPELINE_STATES)
        yield "pipeline_lag_messages", labels, health["lag"]
        if health["last_batch"]:
            yield (
                "pipeline_last_batch_timestamp_seconds",
                labels,
                parse_instant_ns(health["last_batch"]) / 1e9,
            )
        yield from ((f"pipeline_{count}_total", labels, health[count]) for count in COUNTS)


def _of_queue(labels: dict[str, str], queue: Stats) -> Iterator[Sample]:
    yield from (("queue_messages", labels | {"state": state}, queue[state]) for state in _STATES)
    yield from ((f"queue_{counter}_total", labels, queue[counter]) for counter in ("enqueued", *_ENDS))
    # With a 0 to start from, Prometheus's increase() sees the first drop.
    for reason, count in (dict.fromkeys(_DROPS, 0) | queue["drops"]).items():
        yield "queue_dropped_total", labels | {"reason": reason}, count
    yield "queue_failed_total", labels, queue["failed"]
    yield from ((f"queue_{code}", labels, code in queue["trouble"]) for code in ("failing", "dropping"))
    yield "queue_oldest_age_seconds", labels, queue["oldest"] or 0
    yield "queue_workers", labels, queue["consumers"]
    yield "queue_max_messages", labels, queue["max_queued"]
    yield "queue_extended_messages", labels, queue["extended"]
    yield "queue_throttled", labels, queue["throttled"]
    yield "queue_paused", labels, queue["paused"]
    yield "queue_orphaned", labels, queue["orphaned"]
