import pytest

from tests.engine.streams import heard, reader, watcher, with_pattern

# Nothing here depends on the kind of store.
pytestmark = pytest.mark.parametrize("store", ["mem"], indirect=True)


def present(b, topic):
    return sorted(who["info"] for who in b.admin.ok(command="PRESENCE", topic=topic)["clients"])


def test_only_those_who_ask_hear_of_joins_and_leaves_by_name_or_filter(store, clock):
    b = with_pattern(store)
    deaf = watcher(b, "chat/red", info="deaf")
    host = watcher(b, "chat/red", presence=True, info="host")
    assert [who["info"] for who in host.reply["clients"]] == ["deaf"]
    named, wide = watcher(b, "chat/red", info="named"), watcher(b, "chat/+", info="wide")
    watcher(b, "chat/blue", info="elsewhere")
    assert present(b, "chat/red") == ["deaf", "host", "named", "wide"]
    named.ok(command="UNWATCH", topic="chat/red")
    wide.die()
    assert heard(host) == [("join", "named"), ("join", "wide"), ("leave", "named"), ("leave", "wide")]
    assert (heard(deaf), present(b, "chat/red")) == ([], ["deaf", "host"])


def test_a_connection_is_present_from_its_first_watch_to_its_last(harness):
    b = harness()
    host, guest = watcher(b, presence=True, info="host"), watcher(b, route="a", info="guest")
    guest.ok(command="WATCH", topic="t", route="b", info="guest")
    guest.ok(command="WATCH", topic="+", info="guest")
    guest.ok(command="UNWATCH", topic="t")
    assert (heard(host), present(b, "t")) == ([("join", "guest")], ["guest", "host"])
    guest.die()
    assert heard(host) == [("leave", "guest")]


def test_presence_shows_nothing_of_topics_that_either_side_may_not_read(store, clock):
    b = with_pattern(store)
    outsider = watcher(b, "#", reader("chat/open/#"), presence=True, info="outsider")
    insider = watcher(b, "chat/secret", presence=True, info="insider")
    watcher(b, "staff/+", info="staff")
    watcher(b, "chat/+", reader("chat/open/#"), info="another")
    assert (heard(outsider), heard(insider)) == ([("join", "another")], [])
    assert present(b, "chat/secret") == ["insider"]
    assert outsider.ask(command="PRESENCE", topic="chat/secret")["code"] == "denied"


def test_a_listener_that_missed_a_join_is_told_that_it_lost_its_place(harness):
    b = harness()
    host = watcher(b, presence=True)
    host.stalled = True
    watcher(b)
    host.read_on()
    assert heard(host) == [("position_lost", "t")]


def test_asking_again_is_news_only_with_other_info(harness):
    b = harness()
    host, guest = watcher(b, presence=True), watcher(b, info="guest")
    guest.ok(command="WATCH", topic="t", info="guest", since={"offset": 0})
    assert heard(host) == [("join", "guest")]
    guest.ok(command="WATCH", topic="t", info="renamed")
    assert heard(host) == [("leave", "guest"), ("join", "renamed")]


def test_a_second_route_of_one_filter_is_no_news(harness):
    b = harness()
    host, guest = watcher(b, "#", presence=True), watcher(b, "+", route="a", info="guest")
    guest.ok(command="WATCH", topic="+", route="b", info="guest")
    guest.ok(command="UNWATCH", topic="+", route="b")
    assert heard(host) == [("join", "guest")]


def test_a_crowd_that_comes_at_once_is_told_as_a_lost_place_and_asking_again_settles_it(harness):
    b = harness()
    crowd = [b.connect() for _ in range(400)]
    for caller in crowd:
        caller.tell(command="WATCH", topic="t", presence=True)
    news = heard(crowd[0])
    assert (news[-1], len(news) < 399) == (("position_lost", "t"), True)
    assert {len(caller.tell(command="WATCH", topic="t", presence=True)["clients"]) for caller in crowd} == {
        399
    }
    assert heard(crowd[0]) == []
