"""Tests the paths behind the status page, without a browser."""

import json

from tests.network_rig import user

OWN_PAGE = {"X-Ppmq-Page": "1"}
QUEUE = "topic=t&subscriber=s"
USERS = [
    user("admin", Admin=True),
    user("monitor", Monitor=True, Subscribe=["#"]),
    user("reader", Monitor=True, Subscribers=["s"]),
    user("partial", Monitor=True, Subscribers=["s"], Deny=["t/secret"]),
    user("nobody"),
]


def with_dead_letters(daemon, *route_keys):
    worker = daemon.connect()
    worker.publish(*({"Payload": "x", "RouteKey": key} for key in route_keys))
    worker.subscribe(max_in_flight=len(route_keys))
    while not worker.is_quiet():
        for message in worker.take():
            worker.send(
                command="NACK",
                keys=[message["Offset"]],
                dead=True,
                reason=message["RouteKey"],
                **worker.queue,
            )
    return daemon


def test_reasons_go_only_to_those_who_may_read_the_messages(site):
    daemon = with_dead_letters(site(Users=USERS, Anonymous={"Monitor": True}), "open", "secret")
    both = ["open", "secret"]
    for name, wanted in {"admin": both, "reader": both, "partial": ["open"], "monitor": [], None: []}.items():
        queue = json.loads(daemon.request("GET", "/stats", None, name)[1])["topics"]["t"]["subscribers"]["s"]
        assert (list(queue["dead_reasons"]), queue["dead"]) == (wanted, 2)
        status, text, _ = daemon.request("GET", f"/queue/dead?{QUEUE}", None, name)
        listed = [message["Reason"] for message in json.loads(text)["messages"]] if status == 200 else []
        assert (status, listed) == (200 if wanted else 403, wanted[::-1])
    assert "secret" not in json.dumps(daemon.ws().ok(command="STATS", dead=True))


def test_dead_letters_are_paged_from_the_newest(site):
    daemon = with_dead_letters(site(Users=USERS), *["r"] * 2100)
    daemon.ask(command="REDRIVE", topic="t", subscriber="s", keys=list(range(30, 2080)))
    offsets, reply = [], {"next": ""}
    while "next" in reply:
        reply = json.loads(
            daemon.request("GET", f"/queue/dead?{QUEUE}&after={reply['next']}", None, "admin")[1]
        )
        offsets += (message["Offset"] for message in reply["messages"])
    assert offsets == [*range(2100, 2079, -1), *range(29, 0, -1)]


def test_a_bad_query_for_the_stats_is_the_callers_fault(site):
    daemon = site(Users=USERS)
    assert [daemon.request("GET", f"/stats?sessions={n}", None, "admin")[0] for n in (1, -1)] == [200, 400]


def test_only_an_admin_on_our_own_page_can_change_a_queue(site):
    daemon = with_dead_letters(site(origins=["*"], Users=USERS), "a", "b")
    path = f"/queue/redrive?{QUEUE}&offset=2"
    assert daemon.request("GET", path, None, "admin", **OWN_PAGE)[0] == 405
    assert daemon.request("OPTIONS", path, None, None, Origin="http://other.example")[0] == 405
    assert daemon.post(path, None, "admin")[0] == 403
    assert daemon.post(path, None, "admin", Origin="http://other.example", **OWN_PAGE)[0] == 403
    assert daemon.post(path, None, "reader", **OWN_PAGE)[0] == 403
    assert daemon.post(f"{path}x", None, "admin", **OWN_PAGE)[0] == 400
    assert daemon.counts()["dead"] == 2
    assert daemon.post(path, None, "admin", Origin=f"http://{daemon.address}", **OWN_PAGE)[0] == 200
    assert daemon.counts()["dead"] == 1
    assert "by admin at 127.0.0.1: requeued 1" in daemon.log()


def test_a_login_that_is_of_no_use_is_asked_for_again(site):
    daemon = site(Users=USERS, Anonymous={"Monitor": True})
    expected = {
        ("/", "nobody"): 401,
        ("/metrics", "nobody"): 403,
        ("/login", None): 401,
        ("/login?not=reader", "reader"): 401,
        ("/login?not=reader", "admin"): 303,
    }
    assert {(path, name): daemon.request("GET", path, None, name)[0] for path, name in expected} == expected
