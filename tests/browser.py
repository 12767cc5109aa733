"""Opening pages in Chromium and Firefox, with the browsers' own network traffic switched off.

Both are driven over WebDriver BiDi. Firefox speaks that protocol itself, so it needs no driver program.
"""

import base64
import itertools
import json
import os
import shutil
import subprocess
import time
from contextlib import closing, contextmanager

import pytest

from tests.helpers import need, need_extra, wait_for

ENTER, ESCAPE, SHIFT, CONTROL = "\ue007", "\ue00c", "\ue008", "\ue009"
LEFT, UP, RIGHT, DOWN = "\ue012", "\ue013", "\ue014", "\ue015"
LAPTOP, PHONE = (1366, 768), (390, 844)
# Two clicks count as a double click if they are closer than this in both time and place.
DOUBLE_CLICK_SECONDS, DOUBLE_CLICK_PIXELS = 0.6, 20
CHROMIUM_FLAGS = (
    "--headless",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-extensions",
    "--disable-gpu",
    "--disable-dev-shm-usage",
    "--host-resolver-rules=MAP * ~NOTFOUND",
    "--no-proxy-server",
)
FIREFOX_SETTINGS = {
    "app.normandy.enabled": False,
    "app.update.enabled": False,
    "browser.download.alwaysOpenPanel": False,
    "browser.download.folderList": 2,  # This value means the folder that `browser.download.dir` names.
    "browser.newtabpage.enabled": False,
    "browser.region.update.enabled": False,
    "browser.safebrowsing.downloads.enabled": False,
    "browser.safebrowsing.malware.enabled": False,
    "browser.safebrowsing.phishing.enabled": False,
    "datareporting.policy.dataSubmissionEnabled": False,
    "dom.ipc.processPrelaunch.enabled": False,
    "dom.push.connection.enabled": False,
    "extensions.update.enabled": False,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
    "network.dns.disabled": True,
    "network.proxy.type": 0,
    "network.trr.mode": 5,  # This value switches DNS over HTTPS off.
    "toolkit.telemetry.enabled": False,
}


class Browser:
    """One tab of a browser. Keys and clicks are real input events, and `errors` lists the pages' uncaught errors."""

    def __init__(self, connection, downloads):
        self.connection, self.downloads, self.errors = connection, downloads, []
        self._ids = itertools.count()
        self._last_click = (0.0, -100, -100)

    def begin(self):
        self.command("session.subscribe", events=["log.entryAdded"])
        self.tab = self.command("browsingContext.create", type="tab")["context"]
        return self

    def command(self, method, **parameters):
        number = next(self._ids)
        self.connection.send(json.dumps({"id": number, "method": method, "params": parameters}))
        while (message := json.loads(self.connection.recv())).get("id") != number:
            if message.get("method") == "log.entryAdded" and message["params"]["level"] == "error":
                self.errors.append(message["params"]["text"])
        assert message["type"] == "success", message
        return message["result"]

    def open(self, page, size=LAPTOP):
        self.command("browsingContext.setViewport", context=self.tab, viewport={"width": size[0], "height": size[1]})
        self.command("browsingContext.navigate", context=self.tab, url=page.absolute().as_uri(), wait="complete")

    def reload(self):
        self.command("browsingContext.reload", context=self.tab, wait="complete")

    def evaluate(self, expression):
        """Return the value of a JavaScript expression, which may use `await`, and `all(selector)` for a list."""
        script = f"""(async () => {{
            const all = (selector) => [...document.querySelectorAll(selector)];
            return JSON.stringify(({expression}) ?? null);
        }})()"""
        answer = self.command("script.evaluate", expression=script, target={"context": self.tab}, awaitPromise=True)
        assert answer["type"] == "success", answer["exceptionDetails"]["text"]
        return json.loads(answer["result"]["value"])

    def values(self, selector, attribute):
        return self.evaluate(f"all({json.dumps(selector)}).map((element) => element.{attribute})")

    def texts(self, selector):
        return self.values(selector, "textContent")

    def boxes(self, selector):
        return self.values(selector, "getBoundingClientRect()")

    def press(self, *texts, holding=None):
        keys = "".join(texts).replace("\n", ENTER)
        actions = [{"type": kind, "value": key} for key in keys for kind in ("keyDown", "keyUp")]
        if holding:
            actions = [{"type": "keyDown", "value": holding}, *actions, {"type": "keyUp", "value": holding}]
        self._perform({"type": "key", "id": "keyboard", "actions": actions})

    def click(self, selector, at=0, **how):
        """Click the middle of the element at this position among those that match, scrolling to it if need be."""
        element = f"all({json.dumps(selector)}).at({at})"
        box = self.evaluate(f"{element}.scrollIntoView({{block: 'nearest'}}), {element}.getBoundingClientRect()")
        self.click_at(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2, **how)

    def click_at(self, x, y, times=1, pointer="mouse"):
        when, last_x, last_y = self._last_click
        if max(abs(x - last_x), abs(y - last_y)) < DOUBLE_CLICK_PIXELS:
            time.sleep(max(0, when + DOUBLE_CLICK_SECONDS - time.monotonic()))
        click = [{"type": "pointerDown", "button": 0}, {"type": "pointerUp", "button": 0}]
        actions = [{"type": "pointerMove", "x": round(x), "y": round(y)}, *click]
        for _ in range(times - 1):
            actions += [{"type": "pause", "duration": 100}, *click]
        self._perform({"type": "pointer", "id": pointer, "parameters": {"pointerType": pointer}, "actions": actions})
        self._last_click = (time.monotonic(), x, y)

    def _perform(self, source):
        self.command("input.performActions", context=self.tab, actions=[source])

    def saved(self, name, to):
        """Wait until the download is complete, and move it into the folder `to`."""
        file = self.downloads / name
        wait_for(lambda: list(self.downloads.iterdir()) == [file] and file.stat().st_size, 30)
        return shutil.move(file, to / name)

    def screenshot(self, file, whole_page=False):
        origin = "document" if whole_page else "viewport"
        picture = self.command("browsingContext.captureScreenshot", context=self.tab, origin=origin)
        file.write_bytes(base64.b64decode(picture["data"]))


def _connect(url):
    import websocket  # Selenium depends on this library.

    return closing(websocket.create_connection(url, timeout=120, suppress_origin=True, http_no_proxy=["*"]))


@contextmanager
def chromium(folder):
    need_extra("selenium")
    from selenium import webdriver

    binary, driver_binary = shutil.which("chromium"), shutil.which("chromedriver")
    need(binary and driver_binary, "chromium and chromedriver")
    (downloads := folder / "downloads").mkdir()
    options = webdriver.ChromeOptions()
    options.binary_location = binary
    for flag in CHROMIUM_FLAGS:
        options.add_argument(flag)
    if os.geteuid() == 0:  # Chromium refuses to start as root with its sandbox on.
        options.add_argument("--no-sandbox")
    settings = {
        "download.default_directory": str(downloads),
        "profile.default_content_setting_values.automatic_downloads": 1,
    }
    options.add_experimental_option("prefs", settings)
    options.set_capability("webSocketUrl", True)
    # Selenium downloads nothing and sends no statistics when it is given the driver's path.
    with (
        webdriver.Chrome(options, webdriver.ChromeService(driver_binary)) as driver,
        _connect(driver.capabilities["webSocketUrl"]) as connection,
    ):
        yield Browser(connection, downloads).begin()


@contextmanager
def firefox(folder):
    need_extra("selenium")
    need(binary := shutil.which("firefox-esr") or shutil.which("firefox"), "firefox")
    profile, downloads = folder / "profile", folder / "downloads"
    profile.mkdir()
    downloads.mkdir()
    settings = FIREFOX_SETTINGS | {"browser.download.dir": str(downloads)}
    (profile / "user.js").write_text("".join(f'user_pref("{k}", {json.dumps(v)});\n' for k, v in settings.items()))
    command = [binary, "--headless", "--no-remote", "--profile", profile, "--remote-debugging-port=0"]
    environment = os.environ | {"HOME": str(folder), "MOZ_CRASHREPORTER_DISABLE": "1"}
    with (
        (folder / "firefox.log").open("w") as log,
        subprocess.Popen(command, env=environment, stdout=log, stderr=log) as process,
    ):
        try:
            # Firefox picks a free port, and names it in this file once it is listening.
            address = profile / "WebDriverBiDiServer.json"
            wait_for(lambda: address.exists() and address.stat().st_size, 120)
            with _connect("ws://{ws_host}:{ws_port}/session".format(**json.loads(address.read_text()))) as connection:
                browser = Browser(connection, downloads)
                browser.command("session.new", capabilities={})
                yield browser.begin()
        finally:
            process.terminate()


BROWSERS = {"chromium": chromium, "firefox": firefox}
in_each_browser = pytest.mark.parametrize("browser", BROWSERS, indirect=True, scope="module")
