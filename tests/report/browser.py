"""Headless Chromium over its DevTools pipe, and headless Firefox over WebDriver BiDi, behind one small interface.

Neither looks up a host, so only files and the loopback address can be reached.
"""

import base64
import json
import os
import select
import signal
import subprocess
import time
from contextlib import contextmanager
from types import SimpleNamespace

from websockets.sync.client import connect

PATIENCE_SECONDS = 120
HEIGHT = 900
CHROMIUM_FLAGS = [
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"),
    *("--disable-component-update", "--disable-sync", "--hide-scrollbars", "--remote-debugging-pipe"),
    *("--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"),
]
FIREFOX_PREFERENCES = {
    "network.dns.disabled": True,
    "network.proxy.type": 0,
    "network.trr.mode": 5,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
}
# Each key's code in Windows, which Chromium wants, and in WebDriver.
KEYS = {"Tab": (9, "\ue004"), "ArrowRight": (39, "\ue014"), "ArrowDown": (40, "\ue015")}
A4_CENTIMETRES = 21.0, 29.7


@contextmanager
def _running(command, **pipes):
    with subprocess.Popen(command, start_new_session=True, **pipes) as process:
        try:
            yield process
        finally:
            os.killpg(process.pid, signal.SIGKILL)


@contextmanager
def open_chromium(program, profile):
    as_root = hasattr(os, "geteuid") and os.geteuid() == 0
    command = [program, *CHROMIUM_FLAGS, *["--no-sandbox"] * as_root, f"--user-data-dir={profile}", "about:blank"]
    # Chromium reads commands from descriptor 3 and answers on 4.
    command = ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1', "sh", *command]
    with _running(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as process:
        yield Chromium(process)


@contextmanager
def open_firefox(program, profile, dark=False):
    preferences = {**FIREFOX_PREFERENCES, "layout.css.prefers-color-scheme.content-override": int(not dark)}
    lines = (f"user_pref({json.dumps(name)}, {json.dumps(value)});\n" for name, value in preferences.items())
    (profile / "user.js").write_text("".join(lines))
    command = [program, "--headless", "--no-remote", "--profile", profile, "--remote-debugging-port", "0"]
    with _running(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        address, deadline = profile / "WebDriverBiDiServer.json", time.monotonic() + PATIENCE_SECONDS
        while not (address.exists() and address.stat().st_size):
            assert process.poll() is None and time.monotonic() < deadline, "Firefox does not start"
            time.sleep(0.05)
        url = "ws://127.0.0.1:{ws_port}/session".format(**json.loads(address.read_text()))
        with connect(url, max_size=None, proxy=None, ping_interval=None, open_timeout=PATIENCE_SECONDS) as socket:
            yield Firefox(socket)


class Browser:
    """Both protocols number their commands, and send events in between the answers."""

    def __init__(self):
        self.sent, self.events, self.session = 0, [], {}

    def call(self, method, **params):
        self.sent += 1
        self._send(json.dumps({"id": self.sent, "method": method, "params": params, **self.session}))
        while (message := self._receive()).get("id") != self.sent:
            pass
        assert "error" not in message, message
        return message["result"]

    def _receive(self):
        message = json.loads(self._read())
        if "method" in message:
            self.events.append(message)
        return message

    def _seen(self, method):
        return [event["params"] for event in self.events if event["method"] == method]

    def evaluate(self, expression):
        """The value of an expression, or of the promise that it gives, by way of JSON."""
        return json.loads(self._evaluate(f"(async () => JSON.stringify(await ({expression}) ?? null))()"))

    def wait_for(self, expression):
        deadline = time.monotonic() + PATIENCE_SECONDS / 4
        while not self.evaluate(expression):
            assert time.monotonic() < deadline, (expression, self.complaints())
            time.sleep(0.03)

    def load(self, path, width=1100):
        self.events.clear()
        self._load(path.as_uri(), width)

    def visit(self, path, width=1100):
        """Load a file. Returns what the console complained of, and what else the page asked for."""
        self.load(path, width)
        self.evaluate("Promise.allSettled([...document.images].map(image => image.decode())).then(() => 0)")
        requests = [url for url in self._requests() if url != path.as_uri() and not url.startswith("data:")]
        return SimpleNamespace(complaints=self.complaints(), requests=requests)

    def print_to(self, path):
        path.write_bytes(base64.b64decode(self._print()["data"]))

    def screenshot(self, path):
        """Of the whole page."""
        path.write_bytes(base64.b64decode(self._screenshot()["data"]))


class Chromium(Browser):
    def __init__(self, process):
        super().__init__()
        self.process, self.unread = process, b""
        target = self.call("Target.createTarget", url="about:blank")
        self.session = self.call("Target.attachToTarget", flatten=True, **target)
        for domain in ("Page", "Network", "Runtime", "Log"):
            self.call(f"{domain}.enable")

    def _send(self, text):
        self.process.stdin.write(text.encode() + b"\0")

    def _read(self):
        while b"\0" not in self.unread:
            assert select.select([self.process.stdout], [], [], PATIENCE_SECONDS)[0], "Chromium does not answer"
            chunk = self.process.stdout.read(1 << 20)
            assert chunk, "Chromium has ended"
            self.unread += chunk
        text, self.unread = self.unread.split(b"\0", 1)
        return text

    def _evaluate(self, script):
        answer = self.call("Runtime.evaluate", expression=script, returnByValue=True, awaitPromise=True)
        assert "exceptionDetails" not in answer, answer
        return answer["result"]["value"]

    def _load(self, url, width):
        self.call("Emulation.setDeviceMetricsOverride", width=width, height=HEIGHT, deviceScaleFactor=1, mobile=False)
        self.call("Page.navigate", url=url)
        while not self._seen("Page.loadEventFired"):
            self._receive()

    def _requests(self):
        return [seen["request"]["url"] for seen in self._seen("Network.requestWillBeSent")]

    def complaints(self):
        logged = [seen["entry"]["text"] for seen in self._seen("Log.entryAdded")]
        console = [seen for seen in self._seen("Runtime.consoleAPICalled") if seen["type"] in ("warning", "error")]
        return logged + list(map(str, console + self._seen("Runtime.exceptionThrown")))

    def hover(self, x, y):
        self.call("Input.dispatchMouseEvent", type="mouseMoved", x=x, y=y)

    def drag(self, *points):
        """With one point, it is a click."""
        self.hover(*points[0])
        steps = [("mousePressed", points[0]), *(("mouseMoved", point) for point in points[1:])]
        for kind, (x, y) in [*steps, ("mouseReleased", points[-1])]:
            held = int(kind != "mouseReleased")
            self.call("Input.dispatchMouseEvent", type=kind, x=x, y=y, button="left", buttons=held, clickCount=1)

    def tap(self, x, y):
        self.call("Input.dispatchTouchEvent", type="touchStart", touchPoints=[{"x": x, "y": y}])
        self.call("Input.dispatchTouchEvent", type="touchEnd", touchPoints=[])

    def wheel(self, x, y, pixels):
        self.call("Input.dispatchMouseEvent", type="mouseWheel", x=x, y=y, deltaX=0, deltaY=pixels)

    def press(self, *keys):
        for key in keys:
            more = {"windowsVirtualKeyCode": KEYS[key][0]} if key in KEYS else {"text": key}
            for kind in ("keyDown", "keyUp"):
                self.call("Input.dispatchKeyEvent", type=kind, key=key, **more)

    @contextmanager
    def without_scripts(self):
        self.call("Emulation.setScriptExecutionDisabled", value=True)
        try:
            yield
        finally:
            self.call("Emulation.setScriptExecutionDisabled", value=False)

    def prefer(self, scheme):
        self.call("Emulation.setEmulatedMedia", features=[{"name": "prefers-color-scheme", "value": scheme}])

    def _print(self):
        return self.call("Page.printToPDF", paperWidth=A4_CENTIMETRES[0] / 2.54, paperHeight=A4_CENTIMETRES[1] / 2.54)

    def _screenshot(self):
        size = self.call("Page.getLayoutMetrics")["cssContentSize"]
        return self.call("Page.captureScreenshot", clip={**size, "scale": 1}, captureBeyondViewport=True)


class Firefox(Browser):
    def __init__(self, socket):
        super().__init__()
        self._send, self._read = socket.send, lambda: socket.recv(PATIENCE_SECONDS)
        self.call("session.new", capabilities={})
        self.tab = self.call("browsingContext.create", type="tab")
        self.tab = {"context": self.tab["context"]}
        events = ["log.entryAdded", "network.beforeRequestSent"]
        self.call("session.subscribe", events=events, contexts=[self.tab["context"]])

    def _evaluate(self, script):
        answer = self.call("script.evaluate", expression=script, target=self.tab, awaitPromise=True)
        assert answer["type"] == "success", answer
        return answer["result"]["value"]

    def _load(self, url, width):
        self.call("browsingContext.setViewport", **self.tab, viewport={"width": width, "height": HEIGHT})
        self.call("browsingContext.navigate", **self.tab, url=url, wait="complete")

    def _requests(self):
        return [seen["request"]["url"] for seen in self._seen("network.beforeRequestSent")]

    def complaints(self):
        return [seen["text"] for seen in self._seen("log.entryAdded") if seen["level"] in ("warn", "error")]

    def _act(self, kind, actions, **parameters):
        source = {"type": kind, "id": parameters.get("pointerType", kind), "parameters": parameters, "actions": actions}
        self.call("input.performActions", **self.tab, actions=[source])

    def hover(self, x, y):
        self._act("pointer", [{"type": "pointerMove", "x": x, "y": y}], pointerType="mouse")

    def drag(self, *points):
        first, *rest = ({"type": "pointerMove", "x": x, "y": y} for x, y in points)
        down, up = ({"type": kind, "button": 0} for kind in ("pointerDown", "pointerUp"))
        self._act("pointer", [first, down, *rest, up], pointerType="mouse")

    def tap(self, x, y):
        presses = [{"type": kind, "button": 0} for kind in ("pointerDown", "pointerUp")]
        self._act("pointer", [{"type": "pointerMove", "x": x, "y": y}, *presses], pointerType="touch")

    def wheel(self, x, y, pixels):
        self._act("wheel", [{"type": "scroll", "x": x, "y": y, "deltaX": 0, "deltaY": pixels}])

    def press(self, *keys):
        values = [KEYS[key][1] if key in KEYS else key for key in keys]
        self._act("key", [{"type": kind, "value": value} for value in values for kind in ("keyDown", "keyUp")])

    def _print(self):
        page = dict(zip(("width", "height"), A4_CENTIMETRES, strict=True))
        return self.call("browsingContext.print", **self.tab, page=page, shrinkToFit=False)

    def _screenshot(self):
        return self.call("browsingContext.captureScreenshot", **self.tab, origin="document")
