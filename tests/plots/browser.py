"""Headless Chromium, driven over its DevTools pipe."""

import base64
import json
import os
import select
import signal
import subprocess
from contextlib import contextmanager
from types import SimpleNamespace

FLAGS = [
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"),
    *("--disable-component-update", "--disable-sync", "--hide-scrollbars", "--remote-debugging-pipe"),
]
PATIENCE_SECONDS = 90


@contextmanager
def open_browser(program, profile):
    as_root = hasattr(os, "geteuid") and os.geteuid() == 0
    command = [program, *FLAGS, *["--no-sandbox"] * as_root, f"--user-data-dir={profile}", "about:blank"]
    # Chromium reads commands from descriptor 3 and answers on 4.
    command = ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1', "sh", *command]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen(command, start_new_session=True, **pipes) as process:
        try:
            yield Browser(process)
        finally:
            os.killpg(process.pid, signal.SIGKILL)


class Browser:
    def __init__(self, process):
        self.process, self.unread, self.sent, self.events, self.session = process, b"", 0, [], {}
        target = self.call("Target.createTarget", url="about:blank")
        self.session = self.call("Target.attachToTarget", flatten=True, **target)
        for domain in ("Page", "Network", "Runtime", "Log"):
            self.call(f"{domain}.enable")

    def call(self, method, **params):
        self.sent += 1
        command = {"id": self.sent, "method": method, "params": params, **self.session}
        self.process.stdin.write(json.dumps(command).encode() + b"\0")
        while (message := self._receive()).get("id") != self.sent:
            pass
        assert "error" not in message, message
        return message["result"]

    def _receive(self):
        while b"\0" not in self.unread:
            assert select.select([self.process.stdout], [], [], PATIENCE_SECONDS)[0], "Chromium does not answer"
            chunk = self.process.stdout.read(1 << 20)
            assert chunk, "Chromium has ended"
            self.unread += chunk
        text, self.unread = self.unread.split(b"\0", 1)
        message = json.loads(text)
        if "method" in message:
            self.events.append(message)
        return message

    def _seen(self, method):
        return [event["params"] for event in self.events if event["method"] == method]

    def evaluate(self, script):
        answer = self.call("Runtime.evaluate", expression=script, returnByValue=True, awaitPromise=True)
        assert "exceptionDetails" not in answer, answer
        return answer["result"].get("value")

    def visit(self, path, width):
        """Load a file. Returns what the console complained of, and what else the page asked for."""
        self.call("Emulation.setDeviceMetricsOverride", width=width, height=800, deviceScaleFactor=1, mobile=False)
        self.events.clear()
        self.call("Page.navigate", url=path.as_uri())
        while not self._seen("Page.loadEventFired"):
            self._receive()
        self.evaluate("Promise.allSettled([...document.images].map(image => image.decode())).then(() => 0)")
        complaints = [seen["entry"]["text"] for seen in self._seen("Log.entryAdded")]
        complaints += map(str, self._seen("Runtime.consoleAPICalled") + self._seen("Runtime.exceptionThrown"))
        urls = [seen["request"]["url"] for seen in self._seen("Network.requestWillBeSent")]
        requests = [url for url in urls if url != path.as_uri() and not url.startswith("data:")]
        return SimpleNamespace(complaints=complaints, requests=requests)

    def screenshot(self, path):
        """Of the whole page, for a person to look at."""
        size = self.call("Page.getLayoutMetrics")["cssContentSize"]
        picture = self.call("Page.captureScreenshot", clip={**size, "scale": 1}, captureBeyondViewport=True)
        path.write_bytes(base64.b64decode(picture["data"]))
