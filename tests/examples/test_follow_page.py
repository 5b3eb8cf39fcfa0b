import threading
from contextlib import closing
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from tests.browser import browser as browser
from tests.relay import Relay
from tests.rig import eventually, unused_port

pytest.importorskip("aiohttp")

GAP = "Earlier messages are no longer kept."


@pytest.fixture
def origin():
    handler = partial(SimpleHTTPRequestHandler, directory=Path(__file__).parents[2] / "examples")
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_the_page_follows_a_topic_and_recovers_or_says_what_it_lost(serve, browser, origin):
    http = {"Listen": f"127.0.0.1:{unused_port()}", "Origins": [origin]}
    daemon = serve({"History": {"Size": 3}}, Http=http, Anonymous={"Subscribe": ["t/#"]})

    def texts(selector):
        return browser.execute_script(
            "return [...document.querySelectorAll(arguments[0])].map(node => node.textContent)", selector
        )

    def publish_while_the_page_is_cut_off(*payloads):
        del daemon.settings["Http"]
        daemon.restart().connect().publish(*payloads)
        assert texts("#state") == ["reconnecting"]
        daemon.settings["Http"] = http
        daemon.restart()

    daemon.connect().publish("old")
    browser.get(f"{origin}/follow.html?topic=t&daemon=ws://{http['Listen']}/ws")
    eventually(lambda: texts("#state") == ["live"])
    daemon.connect().publish("<b>live</b>")
    eventually(lambda: texts("li span") == ["<b>live</b>", "old"])
    publish_while_the_page_is_cut_off("missed")
    eventually(lambda: texts("li span") == ["missed", "<b>live</b>", "old"])
    publish_while_the_page_is_cut_off(*"abcd")
    eventually(lambda: texts("li span") == [*"dcb", GAP])

    browser.get(f"{origin}/follow.html?topic=private&daemon=ws://{http['Listen']}/ws")
    eventually(lambda: "may not read" in texts("#state")[0])


def test_the_page_notices_a_silent_cut_and_catches_up(serve, browser, origin):
    def text(selector):
        return browser.find_element("css selector", selector).text

    http = {"Listen": f"127.0.0.1:{(port := unused_port())}", "Origins": [origin]}
    daemon = serve({"History": {"Size": 3}}, Http=http, Anonymous={"Subscribe": ["t/#"]})
    with closing(Relay(port)) as relay:
        browser.get(f"{origin}/follow.html?topic=t&daemon=ws://127.0.0.1:{relay.port}/ws")
        eventually(lambda: text("#state") == "live")
        relay.flowing.clear()
        daemon.connect().publish("missed")
        eventually(lambda: text("#state") == "reconnecting")
        relay.flowing.set()
        eventually(lambda: text("#state") == "live" and text("ol").count("missed") == 1)
