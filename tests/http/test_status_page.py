import shutil
import subprocess

import pytest

from tests.browser import browser  # noqa: F401
from tests.network_rig import EVERYONE, PASSWORD
from tests.rig import eventually, unused_port

MARKUP = "<img src=x onerror=alert(1)><b>"


def text_of(page, selector):
    script = "return [...document.querySelectorAll(arguments[0])].map(found => found.innerText).join('\\n')"
    return " ".join(page.execute_script(script, selector).split())


def test_it_shows_queues_reasons_and_lag_as_text_and_loads_nothing_else(site, browser):  # noqa: F811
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
    assert len(browser.find_elements("css selector", "#queues tbody tr")) == 1


def test_it_shows_a_pipelines_health(site, browser):  # noqa: F811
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


def test_after_a_login_its_charts_follow_the_daemon_and_it_says_when_that_is_gone(site, browser):  # noqa: F811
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


def test_it_lists_mqtt_sessions(site, browser):  # noqa: F811
    if not shutil.which("mosquitto_sub"):
        pytest.skip("needs the package mosquitto-clients")
    port = unused_port()
    daemon = site(Mqtt={"Listen": f"127.0.0.1:{port}"}, Anonymous=EVERYONE)
    session = ["-i", MARKUP, "-c", "-q", "1", "-t", "t/#", "-E"]
    subprocess.run(["mosquitto_sub", "-h", "127.0.0.1", "-p", str(port), *session], check=True)
    daemon.connect().publish(*"abc")
    browser.get(f"http://{daemon.address}/")
    eventually(lambda: text_of(browser, "#mqtt tbody") == f"{MARKUP} $anonymous away 3 0 0")
    assert b"1 session, 0 connected, 3 queued" in daemon.run("status").stdout
