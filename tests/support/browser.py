"""Our pages in a real browser."""

import os
import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest
from selenium import webdriver

MARKUP = "</script><!--<img src=x onerror=document.title='ran'>$data &amp; \u2028é"
FILE_NAME = "&lt;b&gt; 'é' ${x}.png" if os.name == "nt" else "<img src=x onerror=document.title='ran'>.png"
BROWSER_FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --window-size=1200,2400"
)


class Page:
    def __init__(self, driver, folders):
        self.driver, self.folders = driver, folders

    def open(self, path):
        """Open a copy of the file, with nothing beside it."""
        self.driver.get(Path(shutil.copy(path, self.folders.mktemp("alone"))).as_uri())
        self.settle()
        return self

    def settle(self):
        self.driver.execute_async_script("requestAnimationFrame(() => requestAnimationFrame(arguments[0]))")

    def all(self, selector):
        return self.driver.find_elements("css selector", selector)

    def texts(self, selector):
        script = "return [...document.querySelectorAll(arguments[0])].map((found) => found.textContent)"
        return self.driver.execute_script(script, selector)

    @contextmanager
    def narrow(self):
        """As on a phone, 360 pixels wide."""
        phone = {"width": 360, "height": 700, "deviceScaleFactor": 1, "mobile": True}
        self.driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", phone)
        try:
            self.settle()
            yield
        finally:
            self.driver.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})

    def width(self):
        return self.driver.execute_script("return document.documentElement.scrollWidth")

    def assert_sound(self):
        assert self.driver.get_log("browser") == []
        assert self.driver.execute_script("return [...document.images].every((image) => image.naturalWidth)")
        assert not any(word in self.texts("main")[0] for word in ("NaN", "undefined", "[object"))


@contextmanager
def chromium(folders):
    """Chromium from PATH or KAIRKIT_CHROMIUM, with its driver. Nothing is downloaded."""
    setting = os.environ.get("KAIRKIT_CHROMIUM")
    names = [setting] if setting else ["chromium", "chromium-browser", "google-chrome"]
    browser = next(filter(None, map(shutil.which, names)), None)
    driver = browser and (shutil.which("chromedriver", path=Path(browser).parent) or shutil.which("chromedriver"))
    if not driver:
        stop = pytest.fail if os.environ.get("CI") else pytest.skip
        stop("needs Chromium and chromedriver: put them on PATH, or name the browser in KAIRKIT_CHROMIUM")
    options = webdriver.ChromeOptions()
    options.binary_location = browser
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    as_root = hasattr(os, "geteuid") and os.geteuid() == 0
    for flag in BROWSER_FLAGS.split() + ["--no-sandbox"] * as_root:
        options.add_argument(flag)
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as started:
        yield Page(started, folders)
