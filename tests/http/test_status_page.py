import signal
import time
from contextlib import closing

import pytest

from tests.browser import browser as browser
from tests.mqtt.device import Device
from tests.network_rig import EVERYONE, PASSWORD, user
from tests.rig import eventually, unused_port

MARKUP = "<img src=x onerror=alert(1)><b>"


def text_of(page, selector):
    script = "return [...document.querySelectorAll(arguments[0])].map(found => found.innerText).join('\\n')"
    return " ".join(page.execute_script(script, selector).split())


def click(page, selector, label):
    def found():
        return [each for each in page.find_elements("css selector", selector) if each.text == label]

    eventually(found)[0].click()


def poll(page):
    """Have the page poll now, and wait until it has drawn the reply."""
    page.execute_async_script("poll().then(arguments[0])")


@pytest.fixture
def phone(browser):
    screen = {"width": 375, "height": 667, "deviceScaleFactor": 1, "mobile": True}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
    yield browser
    browser.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})


def test_it_shows_queues_reasons_and_lag_as_text_and_loads_nothing_else(site, browser):
    daemon = site(Anonymous={"Monitor": True, "Subscribers": ["s"]})
    daemon.ask(command="DECLARE", topic=MARKUP, subscriber="s")
    daemon.ask(command="DECLARE", topic=MARKUP, cursor="etl")
    worker = daemon.connect()
    worker.publish(*"abc", topic=MARKUP)
    worker.subscribe(MARKUP, max_in_flight=1)
    worker.ok(command="NACK", keys=[1], dead=True, reason=f"bad {MARKUP}", **worker.queue)
    browser.get(f"http://{daemon.address}/")
    assert eventually(lambda: text_of(browser, "#queues tbody")).startswith(f"{MARKUP} s 1 1 0 1 ")
    assert text_of(browser, "#dead tbody") == f"{MARKUP} s bad {MARKUP} 1"
    assert text_of(browser, "#cursors tbody") == f"etl cursor {MARKUP} 3"
    assert "1 dead letter" in text_of(browser, "#troubles")
    assert not browser.find_elements("css selector", "img")
    loaded = browser.execute_script("return performance.getEntriesByType('resource').map(each => each.name)")
    assert set(loaded) == {f"http://{daemon.address}/stats"}
    assert browser.get_log("browser") == []

    browser.find_element("id", "filter").send_keys("IMG")
    eventually(lambda: len(browser.find_elements("css selector", "#queues tbody tr")) == 1)


def test_it_shows_a_pipelines_health(site, browser):
    pipeline = {"Name": "p", "From": "t", "To": {"Parquet": "table"}}
    daemon = site(Anonymous={"Monitor": True, "Subscribe": ["t/#"]}, Pipelines=[pipeline])
    health = {"state": "failed", "topics": ["t"], "error": MARKUP, "error_ns": 1, "read": 7}
    daemon.ask(command="REPORT", topic="t", cursor="p", health=health)
    browser.get(f"http://{daemon.address}/")
    row = eventually(lambda: text_of(browser, "#pipelines tbody"))
    assert row.split()[:2] == ["p", "failed"]
    assert " 7 0 0 0 " in row
    assert row.endswith(f"ago: {MARKUP}")
    assert not browser.find_elements("css selector", "img")


def test_it_lists_schedules_and_the_filter_finds_them(site, browser):
    schedules = [{"Name": name, "Cron": "0 3 1 1 *", "Topic": "t"} for name in ("yearly", MARKUP)]
    daemon = site(Anonymous={"Monitor": True}, Schedules=schedules)
    browser.get(f"http://{daemon.address}/")
    rows = eventually(lambda: text_of(browser, "#schedules tbody"))
    assert rows.startswith(f"{MARKUP} 0 3 1 1 * UTC t \N{EN DASH} in ")
    assert not browser.find_elements("css selector", "img")
    browser.find_element("id", "filter").send_keys("year")
    eventually(lambda: text_of(browser, "#schedules tbody td:first-child") == "yearly")
    assert not browser.find_element("id", "nothing").is_displayed()


def test_after_a_login_its_charts_follow_the_daemon_and_it_says_when_that_is_gone(site, browser):
    daemon = site()
    browser.get(f"http://ann:{PASSWORD}@{daemon.address}/")
    eventually(lambda: text_of(browser, "#health") == "all is well")
    daemon.connect().publish(*["x"] * 1200)
    eventually(lambda: "queued 1,200" in text_of(browser, "#backlog .legend"))
    line = browser.execute_script("return document.querySelector('#backlog polyline').getAttribute('points')")
    heights = [float(point.split(",")[1]) for point in line.split()]
    assert heights[-1] < heights[0]
    daemon.stop()
    eventually(lambda: "no answer" in text_of(browser, "#health"))


def test_a_queue_that_only_fails_or_drops_is_not_well(site, browser):
    daemon = site(Anonymous={"Monitor": True}, topic={"MaxQueued": 10, "WhenFull": "drop"})
    worker = daemon.connect()
    worker.publish(*["x"] * 1000)
    keys = [message["Offset"] for message in worker.subscribe().take()]
    worker.ok(acks=keys[:1], command="NACK", keys=keys[1:], delay="1h", **worker.queue)
    browser.get(f"http://{daemon.address}/")
    eventually(lambda: text_of(browser, "#health") == "1 to look at")
    assert "9 of its last 9 attempts failed; dropped 990 messages" in text_of(browser, "#troubles")
    assert b"failing, dropping, queue_full: 990, failed: 9" in daemon.run("status").stdout
    assert 'ppmq_queue_failed_total{subscriber="s",topic="t"} 9.0' in daemon.request("GET", "/metrics")[1]


def test_among_many_queues_the_worst_is_first_and_all_can_be_sorted_and_opened(site, browser):
    names = [f"q{number:03}" for number in range(300)]
    topics = [{"Name": name, "Subscribers": ["s"]} for name in names]
    daemon = site(Anonymous={"Monitor": True}, Topics=topics, Subscribers=[{"Name": "s"}])
    peer = daemon.connect()
    for name in names:
        peer.publish(*["x"] * (50_000 if name == "q277" else 1), topic=name)
    browser.get(f"http://{daemon.address}/")

    def listed():
        return text_of(browser, "#queues td:first-child").split()

    assert (eventually(listed)[:2], text_of(browser, "#troubles li")[:4]) == (["q277", "q000"], "q277")
    click(browser, "#queues > div > button", "and 250 more")
    click(browser, "#troubles button", "and 294 more")
    assert (len(listed()), len(browser.find_elements("css selector", "#troubles li"))) == (300, 300)
    for order in (names, names[::-1]):
        click(browser, "#queues th button", "Topic")
        eventually(lambda order=order: listed() == order)


def test_the_filter_finds_every_session_says_when_nothing_matches_and_survives_a_reload(site, phone):
    port = unused_port()
    daemon = site(Mqtt={"Listen": f"127.0.0.1:{port}"}, Anonymous=EVERYONE)
    for client_id in [f"busy{number}" for number in range(110)] + [MARKUP]:
        with closing(Device(port)) as device:
            device.connect(client_id, 4, clean=False)
            device.subscribe("other" if client_id == MARKUP else "t/#")
    daemon.connect().publish(*"abc")
    phone.get(f"http://{daemon.address}/")
    click(phone, "#mqtt > div > button", "and 61 more")
    eventually(lambda: len(phone.find_elements("css selector", "#mqtt tbody tr")) == 111)
    phone.refresh()
    phone.find_element("id", "filter").send_keys("  IMG ")
    for _ in range(2):
        eventually(lambda: text_of(phone, "#mqtt tbody") == f"{MARKUP} $anonymous away 0 0 0")
        phone.refresh()
    phone.find_element("id", "filter").send_keys("zz")
    eventually(
        lambda: "No queue, cursor, schedule or session matches" in phone.find_element("id", "nothing").text
    )
    assert b"111 sessions, 0 connected, 330 queued" in daemon.run("status").stdout


def test_on_a_phone_the_result_of_a_search_and_its_numbers_are_on_the_screen(site, phone):
    daemon, name = site(Anonymous={"Monitor": True}), "a-topic-with-a-long-name-" * 3
    daemon.ask(command="DECLARE", topic=name, subscriber="s")
    daemon.connect().publish(*["x"] * 1234, topic=name)
    phone.get(f"http://{daemon.address}/#filter=long")
    eventually(lambda: "1,234" in text_of(phone, "#queues tbody"))
    script = "return [...document.querySelectorAll('#queues td')].map(cell => cell.getBoundingClientRect())"
    assert all(box["right"] <= 375 and box["bottom"] <= 667 for box in phone.execute_script(script))
    assert phone.execute_script("return document.documentElement.scrollWidth") == 375


def test_a_poll_shows_a_new_queues_rate_and_keeps_the_selected_text(site, browser):
    daemon = site(Anonymous={"Monitor": True})
    daemon.connect().publish("x")
    browser.get(f"http://{daemon.address}/")
    eventually(lambda: text_of(browser, "#queues tbody"))
    browser.execute_script("getSelection().selectAllChildren(document.querySelector('#troubles li'))")
    selected = browser.execute_script("return getSelection().toString()")
    browser.execute_script("clearTimeout(timer)")
    daemon.ask(command="DECLARE", topic="new", subscriber="s")
    daemon.connect().publish(*["x"] * 500, topic="new")
    poll(browser)
    assert float(text_of(browser, "#queues tr:first-child [data-head='In/s']").replace(",", "")) > 10
    assert text_of(browser, "#troubles").startswith("new")
    assert browser.execute_script("return getSelection().toString()") == selected != ""


def test_a_frozen_daemon_is_soon_shown_as_silent_and_leaves_a_gap_in_the_charts(site, browser):
    daemon = site(Anonymous={"Monitor": True})
    browser.get(f"http://{daemon.address}/")
    eventually(lambda: text_of(browser, "#health") == "all is well")
    daemon.process.send_signal(signal.SIGSTOP)
    start_s = time.monotonic()
    eventually(lambda: "no answer" in text_of(browser, "#health"))
    assert time.monotonic() - start_s < 10  # The request itself is given up only after that long.
    daemon.process.send_signal(signal.SIGCONT)
    eventually(lambda: text_of(browser, "#health") == "all is well")
    assert len(browser.find_elements("css selector", "#backlog .series0 polyline")) >= 2


def test_a_user_without_monitor_is_asked_again_and_another_can_then_log_in(site, browser):
    daemon = site(Users=[user("probe"), user("ann", Monitor=True)])
    browser.get(f"http://probe:{PASSWORD}@{daemon.address}/")
    assert not browser.find_elements("id", "health")
    browser.get(f"http://ann:{PASSWORD}@{daemon.address}/login")
    eventually(lambda: text_of(browser, "#viewer") == "ann · switch user")


def test_an_admin_reads_a_queues_messages_and_mends_it_and_a_monitor_does_neither(site, browser):
    daemon = site(Users=[user("root", Admin=True)], Anonymous={"Monitor": True})
    worker = daemon.connect()
    worker.publish("old", MARKUP)
    worker.subscribe().take()
    worker.ok(command="NACK", keys=[1, 2], dead=True, reason="KeyError", detail=MARKUP, **worker.queue)
    worker.ok(command="UNSUBSCRIBE", **worker.queue)
    worker.publish("waits")
    browser.get(f"http://{daemon.address}/#topic=t&subscriber=s")
    eventually(lambda: "log in as a user who may" in text_of(browser, "#dead-letters"))
    assert (text_of(browser, "#queue button"), "KeyError" in browser.page_source) == ("Refresh", False)

    browser.get(f"http://root:{PASSWORD}@{daemon.address}/login")
    click(browser, "#queues a", "t")
    eventually(lambda: text_of(browser, "#queue .payload") == f"{MARKUP} old waits")
    assert (text_of(browser, ".detail"), browser.find_elements("tag name", "img")) == (
        f"{MARKUP} {MARKUP}",
        [],
    )
    click(browser, "#title button", "Pause")
    click(browser, "#dead-letters li button", "Redrive")
    eventually(lambda: text_of(browser, "#waiting .payload") == f"{MARKUP} waits")
    eventually(lambda: text_of(browser, "#counts .tile:first-child b") == "2")
    assert daemon.counts()["paused"]
    click(browser, "#waiting button", "Purge")
    assert "2 waiting messages" in browser.switch_to.alert.text
    worker.publish("came meanwhile")
    browser.switch_to.alert.accept()
    eventually(lambda: text_of(browser, "#waiting .payload") == "came meanwhile")
    click(browser, "#title button", "Resume")
    click(browser, "#dead-letters button", "Redrive all")
    eventually(lambda: [daemon.counts()[name] for name in ("ready", "dead", "paused")] == [2, 0, False])


def test_the_view_of_a_holding_queue_has_its_counts_and_no_action_that_must_fail(site, browser):
    daemon = site(AutoCreate=True, Anonymous={"Admin": True, "Publish": ["#"]})
    assert daemon.post("/topics/unread", b"waits")[0] == 200
    browser.get(f"http://{daemon.address}/#topic=unread")
    eventually(lambda: text_of(browser, "#counts .tile:first-child b") == "1")
    shown = browser.find_element("id", "queue").text
    assert [text for text in ("Purge", "subscriber is missing", "Loading") if text in shown] == []
