"""The inbox is compared with a model made of a plain dict and set."""

from hypothesis import given, settings
from hypothesis import strategies as st

from ppmq.client.core.inbox import Inbox, Origin
from ppmq.client.messages import Fields

origins = st.sampled_from([Origin("a", "e", 0), Origin("b", "e", 0)])
offsets = st.lists(st.integers(1, 8), max_size=6)
steps = st.tuples(
    st.sampled_from(["add", "add", "pop", "pop_many", "ack", "nack", "close"]), origins, offsets
)


def test_messages_are_read_as_they_came_and_a_redelivery_replaces_the_unread_message():
    inbox, a, b = Inbox(), Origin("a", "e", 0), Origin("b", "e", 0)
    inbox.add(a, [Fields(5), Fields(2), Fields(7)])
    inbox.add(b, [Fields(2)])
    inbox.add(a, [Fields(2, attempt=2), Fields(1)])
    read = [inbox.pop(), *inbox.pop_many(1), *inbox.pop_many(9)]
    assert [(origin.topic, fields.offset, fields.attempt) for origin, fields in read] == [
        ("a", 5, 1),
        ("a", 2, 2),
        ("a", 7, 1),
        ("b", 2, 1),
        ("a", 1, 1),
    ]


@settings(derandomize=True, deadline=None, database=None, max_examples=300)
@given(st.lists(steps, max_size=30))
def test_no_message_is_lost_doubled_or_held_after_it_was_settled(steps):
    inbox, unread, held = Inbox(), {}, set()
    for attempt, (action, origin, offsets) in enumerate(steps):
        places, read = {(origin.topic, origin.epoch, offset) for offset in offsets}, []
        if action == "add":
            inbox.add(origin, [Fields(offset, attempt=attempt) for offset in offsets])
            unread |= dict.fromkeys(places, attempt)
        elif action == "pop":
            read = [inbox.pop()] if unread else []
        elif action == "pop_many":
            read = inbox.pop_many(len(offsets))
            assert len(read) == min(len(offsets), len(unread))
        elif action == "close":
            inbox.drop_all_unread()
            unread.clear()
        else:
            if action == "ack":
                redelivered = {place[2] for place in places if unread.pop(place, None) is not None}
                assert inbox.settle(origin, offsets) == redelivered
            else:
                inbox.release(origin, offsets)
            held -= places
        for source, fields in read:
            held.add(place := (source.topic, source.epoch, fields.offset))
            assert unread.pop(place) == fields.attempt
        assert (inbox.unread, set(inbox.held()), inbox.holds_any()) == (len(unread), held, bool(held))
