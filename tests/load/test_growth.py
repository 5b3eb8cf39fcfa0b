import pytest

from tests.load import growth


def twenty_minutes(memory_mib=0, descriptors=0, disk_mib=0):
    """Caches fill for five minutes, and compaction comes every half. The arguments leak in each minute."""
    return [
        (
            45 + min(second / 60, 5) + memory_mib * second / 60,
            48 + second % 11 + descriptors * second // 60,
            0.5 + second % 30 / 10 + disk_mib * second / 60,
        )
        for second in range(1200)
    ]


def test_caches_that_fill_and_then_stay_are_no_leak():
    assert growth.leaks(twenty_minutes()) == []


@pytest.mark.parametrize(
    ("leak", "word"),
    [({"memory_mib": 0.2}, "memory"), ({"descriptors": 1}, "descriptors"), ({"disk_mib": 0.3}, "disk")],
)
def test_a_slow_leak_is_named(leak, word):
    [name] = growth.leaks(twenty_minutes(**leak))
    assert word in name
