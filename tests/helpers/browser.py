"""Runs `pcnet label` in a subprocess, and drives its page in Chromium."""

import contextlib
import os
import shutil
import subprocess
import sys

import pytest

from tests.helpers.common import ROOT

CANVAS_MARGIN = 8  # pixels around a fitted image


@contextlib.contextmanager
def run_label_server(*arguments, **environment):
    """Yields the `pcnet label` process and the link that it prints."""
    command = [sys.executable, ROOT / "main.py", "label", "--port=0", "--no-browser", *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=os.environ | environment) as process:
        try:
            yield process, process.stdout.readline().strip()
        finally:
            process.kill()


@contextlib.contextmanager
def open_browser_page(width=1280, height=720):
    """Yields a page that can reach only 127.0.0.1, and asserts at exit that no script raised an error."""
    if not shutil.which("chromium"):
        pytest.skip("needs chromium on the PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        flags = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags)
        page, errors = browser.new_context(viewport={"width": width, "height": height}).new_page(), []
        page.on("pageerror", lambda error: errors.append(error))
        page.set_default_timeout(180_000)
        yield page
        assert not errors


def wait_until_idle(page):
    """Waits until the server has responded to every queued action."""
    page.wait_for_selector("#canvas:not(.busy)", state="attached")


def to_screen_position(page, shape, x, y):
    """Returns the screen position of the center of pixel (x, y), while an image of `shape` is fitted to the canvas."""
    box = page.locator("#canvas").bounding_box()
    scale = min((box["width"] - 2 * CANVAS_MARGIN) / shape[1], (box["height"] - 2 * CANVAS_MARGIN) / shape[0])
    return (
        box["x"] + box["width"] / 2 + (x + 0.5 - shape[1] / 2) * scale,
        box["y"] + box["height"] / 2 + (y + 0.5 - shape[0] / 2) * scale,
    )


def drag(page, start, end):
    page.mouse.move(*start)
    page.mouse.down()
    page.mouse.move(*end, steps=4)
    page.mouse.up()
    wait_until_idle(page)


def press_keys(page, *keys):
    for key in keys:
        page.keyboard.press(key)
        wait_until_idle(page)


def click(page, position, modifier=None, button="left"):
    if modifier:
        page.keyboard.down(modifier)
    page.mouse.click(*position, button=button)
    if modifier:
        page.keyboard.up(modifier)
    wait_until_idle(page)
