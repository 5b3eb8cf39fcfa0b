"""The dedupe index's table in memory, held against a dict."""

from random import Random

import pytest

from ppmq.engine.core.bitmaps import PAGE, PAGE_BITS, mask_of, single
from ppmq.engine.queue.dedupe import key_table
from ppmq.engine.queue.dedupe.key_table import KeyTable
from ppmq.protocol.frames import Message


@pytest.mark.parametrize("seed", range(24))
def test_the_table_agrees_with_a_dict_while_its_range_moves(monkeypatch, seed):
    monkeypatch.setattr(key_table, "_MOST_SLOTS", [64, 1 << 18][seed % 2])
    random, table, model, key_at = Random(seed), KeyTable(), {}, {}
    names = [f"key {number}" for number in range(random.choice([5, 200, 3000]))]
    start = stop = random.choice([1, 1000, 1 << 40])

    def publish(offsets):
        messages = [Message(key_at[offset], priority=random.choice([0, 2, 30_000])) for offset in offsets]
        repeats = []
        for offset, message in zip(offsets, messages, strict=True):
            if message.key in model:
                repeats.append((offset, message, model[message.key]))
            else:
                model[message.key] = offset, message.priority
        assert table.add_all(offsets, messages) == repeats
        return repeats

    for _ in range(150):
        offsets = range(stop, min(stop + random.choice([1, 3, 20, 300]), stop - stop % PAGE + PAGE))
        key_at |= {offset: random.choice(names) for offset in offsets}
        table.cover(range(start, stop := offsets.stop))
        routed = offsets if random.random() < 0.6 else [o for o in offsets if random.random() < 0.6]
        repeats = publish(routed)
        moved = {m.key: (random.choice([at, old[0]]), 1) for at, m, old in repeats if random.random() < 0.3}
        removed = list(moved)[::2]
        assert table.remove([*removed, "never there"]) == ["never there"]
        assert table.update(moved) == removed
        model |= moved
        page, share = random.randrange(start, stop) >> PAGE_BITS, random.choice([0, 0.3, 1])
        acked = [key for key, (at, _) in model.items() if at >> PAGE_BITS == page and random.random() < share]
        mask = mask_of([model.pop(key)[0] for key in acked])
        assert table.remove_at(page, mask) == mask
        if random.random() < 0.3:  # An old message comes back, as from a holding queue.
            publish([random.randrange(start, stop)])
        if random.random() < 0.1:
            start = random.randint(start, stop)
            for key in [key for key, (position, _) in model.items() if position < start]:
                assert table.remove_at(*single(model.pop(key)[0]))
            table.cover(range(start, stop))
        if random.random() < 0.05:  # A restart rebuilds the table, in two steps.
            table, middle = KeyTable(), random.randint(start, stop)
            table.cover(range(start, stop))
            table.refill({key: place for key, place in model.items() if place[0] < middle})
            table.refill({key: place for key, place in model.items() if place[0] >= middle})
        sample = random.sample(names, min(len(names), 200))
        assert (table.count, list(map(table.get, sample))) == (len(model), list(map(model.get, sample)))


def test_keys_with_the_same_first_hash_are_told_apart():
    class Clashing(str):
        __slots__ = ()

        def __hash__(self):
            return 7

    table, names = KeyTable(), [Clashing(f"key {number}") for number in range(4)]
    table.cover(range(1, 9))
    repeats = table.add_all(range(1, 9), [Message(name) for name in names * 2])
    assert [(offset, place[0]) for offset, _, place in repeats] == [(5, 1), (6, 2), (7, 3), (8, 4)]
