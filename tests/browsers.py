"""Chromium without a window, which can reach nothing but loopback."""

import os
import shutil

import pytest
from selenium import webdriver
from selenium.webdriver.support.ui import WebDriverWait

HOSTILE = """<img src=x onerror="document.title=1"> </script>'{{7*7}}&amp;"""
# For each piece of visible text: its colour, and the first background behind it.
_COLOURS = """
const found = [], walker = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT);
while (walker.nextNode()) {
  const own = walker.currentNode.parentElement;
  if (!walker.currentNode.data.trim() || !own.checkVisibility() || own.closest(":disabled")) continue;
  let behind = own;
  while (getComputedStyle(behind).backgroundColor === "rgba(0, 0, 0, 0)") behind = behind.parentElement;
  found.push([walker.currentNode.data, getComputedStyle(own).color, getComputedStyle(behind).backgroundColor]);
}
return found;
"""


class Browser(webdriver.Chrome):
    def __init__(self):
        if not (shutil.which("chromium") and shutil.which("chromedriver")):
            pytest.skip("needs Chromium")
        options = webdriver.ChromeOptions()
        options.binary_location = shutil.which("chromium")
        options.set_capability("goog:loggingPrefs", {"browser": "SEVERE"})
        quiet = "--headless --disable-gpu --disable-quic --disable-background-networking --disable-component-update"
        for flag in [*quiet.split(), "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost"]:
            options.add_argument(flag)
        if os.getuid() == 0:
            options.add_argument("--no-sandbox")
        super().__init__(options, webdriver.ChromeService(shutil.which("chromedriver")))
        self.look()

    def look(self, width=1100, height=900, scheme="light"):
        screen = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        self.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
        feature = {"name": "prefers-color-scheme", "value": scheme}
        self.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": [feature]})

    def until(self, condition):
        return WebDriverWait(self, 60, 0.05).until(lambda _: condition())

    def find(self, selector):
        """The first, once there is one."""
        return self.until(lambda: self.find_elements("css selector", selector))[0]

    def texts(self, selector):
        """Of those that are shown, at one moment."""
        script = "return [...document.querySelectorAll(arguments[0])].filter(e => e.checkVisibility())"
        return self.execute_script(f"{script}.map(e => e.innerText.trim())", selector)

    def press(self, *keys):
        self.switch_to.active_element.send_keys(*keys)

    def ask(self, question):
        self.find("#question").send_keys(question + "\n")

    def scrolls_sideways(self):
        return self.execute_script("return document.documentElement.scrollWidth > document.documentElement.clientWidth")

    def faint_texts(self):
        """Those whose contrast is below the 4.5 that WCAG asks for."""
        return [text for text, *colours in self.execute_script(_COLOURS) if _contrast(*colours) < 4.5]


def _contrast(*colours):
    darker, lighter = sorted(map(_luminance, colours))
    return (lighter + 0.05) / (darker + 0.05)


def _luminance(colour):
    shares = [int(part) / 255 for part in colour.removeprefix("rgb(").removesuffix(")").split(",")]
    red, green, blue = (share / 12.92 if share <= 0.04045 else ((share + 0.055) / 1.055) ** 2.4 for share in shares)
    return 0.2126 * red + 0.7152 * green + 0.0722 * blue
