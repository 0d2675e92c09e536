"""The environment for MiniWoB++: the policy sees a screenshot of a small web page, and says where to click.

A page follows from its seed and the clicks so far. So one browser serves all episodes by playing each from
its start, and the samples of a group that click alike are played once.
"""

import atexit
import os
import re
import shutil
import threading
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from rlhf.agents.suites.shared import after_reasoning, try_once
from rlhf.errors import InputError, Unavailable, describe, suggest
from rlhf.user_code import import_extra

WIDTH, HEIGHT = 160, 210  # of every task, in the page's pixels
_INSTRUCTION = "Follow the instruction at the top of this screen. Reply with only the text to click on."
_POINT = re.compile(r"\(?(\d{1,3})[, ]+(\d{1,3})\)?")
_START = "core.EPISODE_MAX_TIME = 1e9; Math.seedrandom(arguments[0]); core.startEpisodeReal();"
_FIND = """
const shown = [...document.querySelectorAll("#area *")].filter((each) => each.offsetParent);
const named = shown.filter((each) => (each.value || each.innerText || "").trim() === arguments[0]);
const box = named.find((each) => !named.some((inner) => inner !== each && each.contains(inner)))
  ?.getClientRects()[0];
return box && [box.x + box.width / 2, box.y + box.height / 2];
"""
_BROWSER = threading.Lock()


class _Screen(NamedTuple):
    image: dict[str, str]  # as a part of a message
    reward: float
    is_done: bool
    has_missed: bool  # the last click named nothing on the page


class MiniWob:
    """One task of MiniWoB++. Its reward is 1 for success, and otherwise 0."""

    def __init__(self, task: str, instruction: str = _INSTRUCTION) -> None:
        pages = Path(str(import_extra("miniwob").__file__)).with_name("html") / "miniwob"
        if task not in (known := [each.stem for each in pages.glob("*.html")]):
            raise InputError(f"MiniWoB++ has no task '{task}'. {suggest(task, known)}")
        self._page, self._instruction = (pages / f"{task}.html").as_uri(), instruction
        try_once(self.reset, f"MiniWoB++'s '{task}'", {})

    def reset(self, seed: int) -> list[Any]:
        """Shows the seed's page."""
        self._seed, self._clicks = seed, tuple[str, ...]()
        return [self._screen().image, self._instruction]

    def step(self, action: str) -> tuple[list[Any], float, bool, dict[str, Any]]:
        """Clicks the element with that text, or the point `X Y`."""
        self._clicks += (after_reasoning(action),)
        if (screen := self._screen()).has_missed:
            self._clicks = self._clicks[:-1]
        remark = "Nothing there has that text. " * screen.has_missed
        return (
            [screen.image, remark + self._instruction],
            screen.reward,
            screen.is_done,
            {"malformed": screen.has_missed},
        )

    def _screen(self) -> _Screen:
        with _BROWSER:
            return _play(self._page, self._seed, self._clicks)


@lru_cache(maxsize=1024)
def _play(page: str, seed: int, clicks: tuple[str, ...]) -> _Screen:
    from selenium.common.exceptions import WebDriverException

    try:
        (browser := _browser()).get(page)
        browser.execute_script(_START, seed)
        if not all(_click(browser, each) for each in clicks):
            return _play(page, seed, clicks[:-1])._replace(has_missed=True)
        is_done, reward = browser.execute_script("return [WOB_DONE_GLOBAL, WOB_RAW_REWARD_GLOBAL];")
        area = {"x": 0, "y": 0, "width": WIDTH, "height": HEIGHT, "scale": 1}
        picture = browser.execute_cdp_cmd("Page.captureScreenshot", {"clip": area})["data"]
    except WebDriverException as error:
        _browser.cache_clear()
        raise Unavailable(f"the browser failed ({describe(error).splitlines()[0]})") from None
    return _Screen(
        {"type": "image", "url": f"data:image/png;base64,{picture}"}, float(reward >= 1), is_done, False
    )


def _click(browser: Any, reply: str) -> bool:
    """Whether there was anything to click. Quotes and a full stop around a text do not count."""
    found = _POINT.fullmatch(reply)
    texts = filter(None, dict.fromkeys([reply, reply.removesuffix(".").strip("\"'")]))
    named = (browser.execute_script(_FIND, each) for each in texts)
    if not (point := [int(found[1]), int(found[2])] if found else next(filter(None, named), None)):
        return False
    if point[0] >= WIDTH or point[1] >= HEIGHT:
        return False
    for kind in ("mousePressed", "mouseReleased"):
        event = {"type": kind, "x": point[0], "y": point[1], "button": "left", "clickCount": 1}
        browser.execute_cdp_cmd("Input.dispatchMouseEvent", event)
    return True


@cache
def _browser() -> Any:
    from selenium import webdriver

    # With a driver named, Selenium downloads none and reports nothing.
    if (driver := shutil.which("chromedriver")) is None:
        raise InputError(
            "MiniWoB++ needs Chromium and its driver, as in: apt install chromium chromium-driver"
        )
    options = webdriver.ChromeOptions()
    flags = ["--headless", "--disable-gpu", "--force-device-scale-factor=2", "--remote-debugging-pipe"]
    flags += ["--window-size=600,600"]  # the default one would cut the page off
    flags += ["--host-resolver-rules=MAP * ~NOTFOUND"]  # the pages are files, and need no network
    for flag in flags + ["--no-sandbox"] * (os.geteuid() == 0):  # Chromium's sandbox refuses to run as root
        options.add_argument(flag)
    browser = webdriver.Chrome(options, webdriver.ChromeService(driver))
    atexit.register(browser.quit)
    return browser
