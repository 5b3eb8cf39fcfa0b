"""A few seeds of the simulator, and proof that it notices faults. scripts/simulate.py runs thousands."""

import gc
import os
import subprocess
import sys
from collections import Counter
from functools import cache
from pathlib import Path
from traceback import extract_tb

import pytest

import ppmq
from ppmq.engine.engine import Engine
from tests.simulation.planted import PLANTED
from tests.simulation.workload import simulate

clean_run = cache(simulate)


def test_the_guarantees_hold_through_every_kind_of_fault():
    events = sum(map(clean_run, range(30)), Counter())
    of_the_disk = {
        "kills",
        "power cuts",
        "failed writes",
        "failed syncs",
        "failures",
        "checkpoints",
        "pauses for compaction",
        "work during syncs",
        "commits of records alone",
        "disk_full",
    }
    of_clients = {"cuts", "half-closes", "stalled readers", "stalled writers", "dead workers"}
    of_flow = {"deferred frames", "waits for buffers", "queue_full", "unavailable"}
    of_features = {
        "deliveries",
        "packets",
        "packets at QoS 0",
        "session drops",
        "progress reports",
        "calls failed",
        "calls cancelled",
        "ticks",
        "postponed",
        "calls done",
        "notices",
        "kept jobs",
        "clock jumps",
    }
    assert of_the_disk | of_clients | of_flow | of_features <= events.keys()


def test_frames_that_are_refused_while_the_store_is_down_leave_nothing_in_memory():
    def engines():
        gc.collect()
        gc.collect()  # What a suspended generator holds may outlive the pass that closes that generator.
        return {id(each) for each in gc.get_objects() if type(each) is Engine}

    before = engines()
    assert sum(simulate(seed)["unavailable"] for seed in range(3))
    assert engines() <= before


def test_a_seed_sends_the_same_bytes_in_another_process():
    program = "from tests.simulation.workload import simulate; print(simulate(7)['checksum'])"
    other = subprocess.check_output(
        [sys.executable, "-c", program],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"PYTHONHASHSEED": "1"},
    )
    assert int(other) == clean_run(7)["checksum"] != clean_run(8)["checksum"]


@pytest.mark.parametrize("fault", PLANTED)
def test_a_planted_fault_breaks_a_seed_that_passes_without_it(monkeypatch, fault):
    owner, name, spoil = PLANTED[fault]
    with monkeypatch.context() as planted:
        planted.setattr(owner, name, spoil(getattr(owner, name)))
        seed = next(filter(is_broken, range(100)), None)
    assert seed is not None, "no seed notices the fault"
    assert clean_run(seed)


def is_broken(seed):
    """A crash of the daemon counts too. A TypeError only means that a fault no longer fits its method."""
    try:
        simulate(seed)
    except Exception as error:
        is_in_daemon = (
            Path(ppmq.__file__).parent in Path(extract_tb(error.__traceback__)[-1].filename).parents
        )
        if isinstance(error, AssertionError) or (is_in_daemon and not isinstance(error, TypeError)):
            return True
        raise
    return False
