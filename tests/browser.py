"""Drives headless Chromium through its DevTools pipe, which needs no driver and no port."""

import json
import os
import select
import shutil
import subprocess
from contextlib import contextmanager

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
_FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-dev-shm-usage",
    "--host-resolver-rules=MAP * ~NOTFOUND",
    "--remote-debugging-pipe",
    *(["--no-sandbox"] if os.geteuid() == 0 else []),
]
_FRAMES = "for (const _ of [1, 2, 3]) await new Promise(requestAnimationFrame)"


@contextmanager
def open_browser(profile):
    # Chromium reads descriptor 3 and writes to 4.
    command = ["sh", "-c", 'exec "$@" 3<&0 4>&1 >&2', "sh", CHROMIUM, *_FLAGS, f"--user-data-dir={profile}"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, bufsize=0, env=os.environ | {"HOME": str(profile)}, **pipes) as process:
        try:
            yield Browser(process)
        finally:
            process.terminate()


class Browser:
    def __init__(self, process):
        self._process, self._unread, self._session, self.events = process, b"", {}, []
        target = self.call("Target.createTarget", url="about:blank")
        self._session = self.call("Target.attachToTarget", **target, flatten=True)
        for domain in ("Page", "Runtime", "Log", "Network"):
            self.call(f"{domain}.enable")

    def call(self, method, **params):
        request = {"id": 1, "method": method, "params": params, **self._session}
        self._process.stdin.write(json.dumps(request).encode() + b"\0")
        while "id" not in (message := self._receive()):
            pass
        assert "error" not in message, message
        return message["result"]

    def _receive(self):
        while b"\0" not in self._unread:
            assert select.select([self._process.stdout], [], [], 120)[0], "Chromium does not answer."
            chunk = self._process.stdout.read(1 << 20)
            assert chunk, "Chromium has ended."
            self._unread += chunk
        text, _, self._unread = self._unread.partition(b"\0")
        message = json.loads(text)
        self.events.append(message)
        return message

    def seen(self, *methods):
        return [event["params"] for event in self.events if event.get("method") in methods]

    def open(self, file, width=1300, height=1600):
        size = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        self.call("Emulation.setDeviceMetricsOverride", **size)
        self.events.clear()
        self.call("Page.navigate", url=file.as_uri())
        while not self.seen("Page.loadEventFired"):
            self._receive()
        self.settle()

    def evaluate(self, expression):
        found = self.call("Runtime.evaluate", expression=expression, returnByValue=True, awaitPromise=True)
        assert "exceptionDetails" not in found, found
        return found["result"].get("value")

    def settle(self):
        self.evaluate(f"(async () => {{ {_FRAMES} }})()")

    def all(self, selector, expression="node.textContent"):
        return self.evaluate(
            f"[...document.querySelectorAll({json.dumps(selector)})].map(node => {expression})"
        )

    def point_at(self, selector, across=0.5):
        box = self.all(selector, "node.getBoundingClientRect().toJSON()")[0]
        place = {"x": box["x"] + across * box["width"], "y": box["y"] + box["height"] / 2}
        self.call("Input.dispatchMouseEvent", type="mouseMoved", **place)
        return place

    def click(self, selector):
        place = self.point_at(selector)
        for kind in ("mousePressed", "mouseReleased"):
            self.call("Input.dispatchMouseEvent", type=kind, button="left", clickCount=1, **place)
        self.settle()

    def press(self, key):
        self.call("Input.dispatchKeyEvent", type="keyDown", key=key, text=key if len(key) == 1 else "")

    def enter(self, selector, value):
        events = "['input', 'change'].map(kind => node.dispatchEvent(new Event(kind)))"
        self.all(selector, f"(node.value = {json.dumps(value)}, {events})")
        self.settle()

    @property
    def problems(self):
        """Uncaught errors, and what the page's policy blocked."""
        return self.seen("Runtime.exceptionThrown", "Log.entryAdded", "Page.javascriptDialogOpening")
