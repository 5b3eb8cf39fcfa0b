"""When a quiet topic's batch gets a tick, and how batches of several topics are cut. Neither needs Spark."""

import json
import time

import pytest

import ppmq
from ppmq.config.pipelines import Watermark
from ppmq.spark.checkpoint import Checkpoint
from ppmq.spark.daemon import DaemonClient
from ppmq.spark.pipelines import idle
from ppmq.spark.pipelines.offsets import Range
from ppmq.spark.pipelines.source import cut_in_step
from tests.spark.rig import put

SECOND_US = 10**6


class Quiet:
    """A pipeline with a Delay of 1s and an Idle of 60s, whose last row is of the second 100."""

    def __init__(self, folder):
        self.now_s, self._batch, self.checkpoint = 1000, -1, Checkpoint(folder)
        self.clock = idle.IdleClock(self.checkpoint, Watermark("t", 10**9, 60 * 10**9))
        (folder / "commits").mkdir()

    def finish_batch(self, has_rows, has_state=True):
        self._batch += 1
        commit = json.dumps({"nextBatchWatermarkMs": 99_000})
        (self.checkpoint.folder / f"commits/{self._batch}").write_text(f"v1\n{commit}")
        idle.note_batch(self.checkpoint, self._batch, has_rows=has_rows, has_state=has_state)

    def tick_after(self, seconds, has_messages=False):
        self.now_s += seconds
        tick_us = self.clock.tick_us(has_messages=has_messages)
        return tick_us and tick_us / SECOND_US


@pytest.fixture
def quiet(tmp_path, monkeypatch):
    quiet = Quiet(tmp_path)
    for name in ("time_ns", "monotonic_ns"):
        monkeypatch.setattr(time, name, lambda: quiet.now_s * 10**9)
    quiet.finish_batch(has_rows=True)
    return quiet


def test_event_time_moves_on_from_the_last_rows_until_no_window_is_open(quiet):
    assert [quiet.tick_after(seconds) for seconds in (59, 1, 1, 9)] == [None, 160, None, 170]
    quiet.finish_batch(has_rows=False, has_state=False)
    assert quiet.tick_after(600) is None


def test_messages_hold_event_time_back_only_if_they_turn_out_to_be_rows(quiet):
    assert quiet.tick_after(600, has_messages=True) is None
    quiet.finish_batch(has_rows=False)
    assert quiet.tick_after(1, has_messages=True) == 700
    quiet.finish_batch(has_rows=True)
    assert quiet.tick_after(59) is None


def test_after_a_start_or_an_outage_it_waits_anew(quiet):
    quiet.now_s += 600
    quiet.clock.wait_anew()
    assert [quiet.tick_after(seconds) for seconds in (59, 1)] == [None, 760]


def test_no_topic_runs_ahead_of_another_in_a_bounded_batch(serve_pipeline):
    daemon = serve_pipeline(From=["in", "other"])
    for topic, count in (("in", 3), ("other", 1), ("in", 3), ("other", 4)):
        put(daemon, *["x"] * count, topic=topic)
    with DaemonClient(ppmq.Endpoint(daemon.socket)) as client:

        def ends(most, *done):
            extents = {topic: client.extent(topic) for topic in ("in", "other")}
            unread = {
                topic: Range(extent.epoch, after, extent.offset)
                for (topic, extent), after in zip(extents.items(), done, strict=True)
            }
            return [each.offset for each in cut_in_step(client, unread, most).values()]

        assert [ends(4, 0, 0), ends(8, 0, 0), ends(1, 3, 0), ends(2, 6, 1)] == [
            [2, 0],
            [4, 1],
            [3, 1],
            [6, 3],
        ]
