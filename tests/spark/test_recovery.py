"""What guards a restart, in the parts that need no Spark session."""

import os

import pytest

import ppmq
from ppmq.spark.checkpoint import sync_location
from ppmq.spark.connector.log import Span
from ppmq.spark.connector.reader import BatchReader, ReadSpec
from ppmq.spark.daemon import DaemonClient
from tests.spark.rig import put


def test_a_planned_range_that_the_log_no_longer_reaches_is_an_error(serve):
    daemon = serve(Topics=[{"Name": "in", "History": {"Size": 10}}])
    put(daemon, "only")
    with DaemonClient(ppmq.Endpoint(daemon.socket)) as client:
        planned = Span("in", client.extent("in").epoch, 0, 5)
        with pytest.raises(ppmq.Error, match="ends at offset 1, before 5"):
            list(BatchReader(ReadSpec(client, "in")).read(planned))


def test_a_checkpoint_that_is_not_where_the_option_says_is_synced_with_every_disk(tmp_path, monkeypatch):
    syncs = []
    monkeypatch.setattr(os, "sync", lambda: syncs.append("all"))
    sync_location(str(tmp_path))
    assert syncs == []
    sync_location(str(tmp_path / "mistyped"))
    assert syncs == ["all"]
