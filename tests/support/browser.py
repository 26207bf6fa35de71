"""Headless Chromium and Firefox, which can reach no network, driven alike through WebDriver BiDi."""

import itertools
import json
import os
import re
import shutil
import subprocess
import tempfile
from contextlib import closing, contextmanager
from pathlib import Path

import pytest
import websocket
from selenium import webdriver

CHROMIUM_FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND",
]
FIREFOX_PREFERENCES = {
    "network.dns.disabled": True,
    "network.proxy.type": 0,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
}


def _program(name, *others):
    if path := next(filter(None, map(shutil.which, (name, *others))), None):
        return path
    pytest.skip(f"needs {name} on the PATH")


def _connect(address):
    return closing(websocket.create_connection(address, timeout=180, suppress_origin=True))


@contextmanager
def chromium(*flags):
    options = webdriver.ChromeOptions()
    options.binary_location = _program("chromium")
    options.set_capability("webSocketUrl", True)
    is_root = hasattr(os, "geteuid") and os.geteuid() == 0
    for flag in [*CHROMIUM_FLAGS, *["--no-sandbox"] * is_root, *flags]:
        options.add_argument(flag)
    with (
        webdriver.Chrome(options, webdriver.ChromeService(_program("chromedriver"))) as driver,
        _connect(driver.capabilities["webSocketUrl"]) as socket,
    ):
        yield Browser(socket)


@contextmanager
def firefox():
    """It speaks BiDi itself, and needs no driver."""
    command = [_program("firefox", "firefox-esr"), "--headless", "--no-remote", "--remote-debugging-port=0"]
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        lines = (
            f'user_pref("{name}", {json.dumps(value)});\n' for name, value in FIREFOX_PREFERENCES.items()
        )
        Path(profile, "user.js").write_text("".join(lines))
        with subprocess.Popen(
            [*command, "--profile", profile], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
        ) as process:
            try:
                address = next(found[0] for line in process.stderr if (found := re.search(r"ws://\S+", line)))
                process.stderr.close()
                with _connect(f"{address}/session") as socket:
                    yield Browser(socket, starts_session=True)
            finally:
                process.terminate()


class Browser:
    """One tab, used with a real pointer and real keys."""

    def __init__(self, socket, starts_session=False):
        self._socket, self._numbers = socket, itertools.count()
        #: What pages have logged, which includes their exceptions.
        self.log = []
        if starts_session:
            self._send("session.new", capabilities={})
        self._tab = self._send("browsingContext.create", type="tab")["context"]
        self._send("session.subscribe", events=["log.entryAdded"], contexts=[self._tab])

    def _send(self, method, **params):
        number = next(self._numbers)
        self._socket.send(json.dumps({"id": number, "method": method, "params": params}))
        while (message := json.loads(self._socket.recv())).get("id") != number:
            self.log.append(message["params"]["text"])
        assert message["type"] == "success", message
        return message["result"]

    def visit(self, page, width=1440, height=1000):
        """`page` is a path or an address, and is loaded anew."""
        self._send(
            "browsingContext.setViewport", context=self._tab, viewport={"width": width, "height": height}
        )
        for address in ("about:blank", page if isinstance(page, str) else page.absolute().as_uri()):
            self._send("browsingContext.navigate", context=self._tab, url=address, wait="complete")

    def evaluate(self, expression, **values):
        """JavaScript, in which the `values` have their names."""
        names = f"const {{{', '.join(values)}}} = {json.dumps(values)}"
        script = f"(async () => {{ {names}; return JSON.stringify((await ({expression})) ?? null); }})()"
        answer = self._send(
            "script.evaluate", expression=script, target={"context": self._tab}, awaitPromise=True
        )
        assert answer["type"] == "success", answer["exceptionDetails"]["text"]
        return json.loads(answer["result"]["value"])

    def wait_for(self, condition, **values):
        poll = f"(function poll() {{ ({condition}) ? resolve() : setTimeout(poll, 10); }})()"
        self.evaluate(f"new Promise((resolve) => {poll})", **values)

    def each(self, selector, expression):
        """`expression` of each `element` that is displayed."""
        found = "[...document.querySelectorAll(selector)].filter((element) => element.checkVisibility())"
        return self.evaluate(f"{found}.map((element) => {expression})", selector=selector)

    def texts(self, selector):
        return [" ".join(text.split()) for text in self.each(selector, "element.textContent")]

    def rectangles(self, selector):
        return self.each(selector, "element.getBoundingClientRect()")

    def centre(self, selector):
        box = self.rectangles(selector)[0]
        return round(box["x"] + box["width"] / 2), round(box["y"] + box["height"] / 2)

    def scroll_to(self, selector):
        self.evaluate("document.querySelector(selector).scrollIntoView({block: 'center'})", selector=selector)

    def click(self, selector):
        self.scroll_to(selector)
        self.drag(self.centre(selector))

    def point_at(self, point):
        self._perform("pointer", [{"type": "pointerMove", "x": point[0], "y": point[1]}])

    def drag(self, start, *points):
        first, *moves = ({"type": "pointerMove", "x": x, "y": y} for x, y in (start, *points))
        press, release = ({"type": kind, "button": 0} for kind in ("pointerDown", "pointerUp"))
        self._perform("pointer", [first, press, *moves, release])

    def wheel(self, point, distance):
        self._perform(
            "wheel", [{"type": "scroll", "x": point[0], "y": point[1], "deltaX": 0, "deltaY": distance}]
        )

    def press(self, *chords):
        """Each is a key, or several that are held together."""
        kinds = ("keyDown", "keyUp")
        self._perform(
            "key", [{"type": kind, "value": key} for chord in chords for kind in kinds for key in chord]
        )

    def _perform(self, source, actions):
        self._send(
            "input.performActions",
            context=self._tab,
            actions=[{"type": source, "id": source, "actions": actions}],
        )
