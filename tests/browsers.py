"""The dashboard in a real browser, through WebDriver: Chromium, or WebKit with TEST_BROWSER=webkit."""

import os
import shutil
import threading
from contextlib import contextmanager

import pytest
from selenium import webdriver
from selenium.webdriver.common.by import By

from harness import until
from kvstore_client.dashboard.server import Dashboard

IS_WEBKIT = os.environ.get("TEST_BROWSER") == "webkit"
NEEDS_BROWSER = pytest.mark.skipif(
    not (IS_WEBKIT or (shutil.which("chromium") and shutil.which("chromedriver"))),
    reason="Chromium or its driver is not installed",
)
_CHROMIUM_FLAGS = [
    "--headless",
    "--no-sandbox",  # It cannot start in a container, and only our own page is loaded.
    "--disable-gpu",
    "--disable-dev-shm-usage",
    # It is to reach nothing but the dashboard.
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
_WATCH_FOR_ERRORS = """
window.errors = [];
addEventListener("error", (event) => errors.push(event.message));
addEventListener("unhandledrejection", (event) => errors.push(String(event.reason)));
addEventListener("securitypolicyviolation", (event) => errors.push(event.violatedDirective));
"""


def _driver(config):
    """Each is given its driver's path, or Selenium would look for one to download."""
    if IS_WEBKIT:
        path = shutil.which("WebKitWebDriver")
        assert path, "install Debian's webkit2gtk-driver"
        # At their usual size, the browser's own bars keep its window wider than a phone.
        (config / "gtk-3.0").mkdir()
        (config / "gtk-3.0/gtk.css").write_text("* { min-width: 0; padding: 0; margin: 0; font-size: 6px; }")
        env = os.environ | {"XDG_CONFIG_HOME": str(config)}
        return webdriver.WebKitGTK(service=webdriver.WebKitGTKService(path, env=env))
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    options.arguments.extend(_CHROMIUM_FLAGS)
    return webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver")))


class Browser:
    """Every method that takes a selector reads the page in one script, so no update can come in between."""

    def __init__(self, folder):
        self.driver = _driver(folder)
        self.run = self.driver.execute_script

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.driver.quit()

    def open(self, link, width=1280):
        self.resize(width)
        self.driver.get(link)
        self.run(_WATCH_FOR_ERRORS)
        self.await_text("#state", "Live")

    @contextmanager
    def showing(self, site, width=1280):
        """Opens the dashboard of a daemon. The page must end without an error, and have loaded nothing else."""
        with Dashboard(site.client(), 0) as server:
            threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
            try:
                self.open(server.link, width)
                yield self
                loaded = self.run("return performance.getEntriesByType('resource').map((each) => each.name)")
                assert (self.run("return errors"), [url for url in loaded if server.link not in url]) == ([], [])
            finally:
                self.driver.get("about:blank")
                server.shutdown()

    def resize(self, width, height=800):
        if IS_WEBKIT:
            self.driver.set_window_size(width, height)
        else:  # Its windows are never as narrow as a phone.
            metrics = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
            self.driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)
        until(lambda: self.run("return innerWidth") == width)

    def update(self):
        """Has the page update now, as it does when its tab comes to the front."""
        self.run("document.dispatchEvent(new Event('visibilitychange'))")

    def texts(self, selector):
        script = "return [...document.querySelectorAll(arguments[0])].map((each) => each.innerText)"
        return [text.strip() for text in self.run(script, selector)]

    def text(self, selector):
        return "\n".join(self.texts(selector))

    def _await(self, condition, selector):
        try:
            until(condition, 60)
        except AssertionError:
            raise AssertionError(f"{selector} has: {self.texts(selector)}") from None

    def await_text(self, selector, text):
        self._await(lambda: text in self.text(selector), selector)

    def await_no_text(self, selector, text):
        self._await(lambda: text not in self.text(selector), selector)

    def await_count(self, selector, count):
        self._await(lambda: len(self.texts(selector)) == count, selector)

    def find(self, selector):
        return self.driver.find_element(By.CSS_SELECTOR, selector)

    def button(self, label, within, having=""):
        """Returns the button of that label, in the first match of `within` that has some text."""
        script = """
        const [label, within, having] = arguments;
        const part = [...document.querySelectorAll(within)].find((each) => each.innerText.includes(having));
        const found = [...part?.querySelectorAll("button") ?? []].find((each) => each.innerText === label);
        found?.scrollIntoView({ block: "center" });
        return found;
        """
        return until(lambda: self.run(script, label, within, having))

    def boxes(self, selector):
        """Returns each match's left, top, right and bottom on the screen."""
        script = """
        return [...document.querySelectorAll(arguments[0])]
          .map((each) => each.getBoundingClientRect())
          .map((box) => [box.left, box.top, box.right, box.bottom].map(Math.round));
        """
        return self.run(script, selector)

    def press(self, *keys):
        webdriver.ActionChains(self.driver, duration=0).send_keys(*keys).perform()

    def double_click(self, element):
        webdriver.ActionChains(self.driver, duration=0).double_click(element).perform()

    @property
    def focus(self):
        """The name of what has the focus, as a screen reader would say it."""
        script = """
        const node = document.activeElement;
        return node.getAttribute("aria-label") ?? (node.id || node.innerText.split("\\n")[0]);
        """
        return self.run(script)
