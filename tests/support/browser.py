"""Headless browsers for the report's tests. They open local files only."""

import itertools
import json
import shutil
import socket
import subprocess
import time
import unicodedata
from contextlib import contextmanager

import pytest
from playwright.sync_api import sync_playwright

OFFLINE_FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
DISABLED_FEATURES = [
    # These use the network. Playwright disables them too, but this list replaces its own.
    *("AutofillServerCommunication", "DialMediaRouteProvider", "MediaRouter", "OptimizationHints", "Translate"),
    # These render the browser's toolbar or start renderers, which costs more than loading the page.
    *("InitialWebUI", "WebUIReloadButton", "WebUIOmniboxPopup", "WebUIOmniboxAimPopup", "WebUIOmniboxFullPopup"),
    *("PaintHolding", "RenderDocument", "SpareRendererForSitePerProcess"),
]
CHROMIUM_FLAGS = [*OFFLINE_FLAGS, "--disable-gpu", "--kiosk", f"--disable-features={','.join(DISABLED_FEATURES)}"]


def launch_chromium():
    """Yield `open_page(path, url_fragment, height)` for a fixture. It fails on any console message or extra request.

    All calls share one tab, which saves starting a renderer for each. Every call loads its document anew.
    """
    executable = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if not executable:
        pytest.skip("no chromium on PATH; install it, such as with `apt-get install chromium`")
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=executable, args=CHROMIUM_FLAGS) as browser,
    ):
        page, console_messages, requests = browser.new_page(offline=True), [], set()
        page.set_default_timeout(10_000)
        page.on("console", lambda message: console_messages.append(message.text))
        page.on("pageerror", lambda error: console_messages.append(str(error)))
        page.on("dialog", lambda dialog: (console_messages.append(dialog.message), dialog.dismiss()))
        page.on("request", lambda request: requests.add(request.url))
        load_ids = itertools.count()

        @contextmanager
        def open_page(path, url_fragment="", height=720):
            url = f"{path.as_uri()}?{next(load_ids)}"  # Without a new query, only the fragment would change.
            console_messages.clear()
            requests.clear()
            page.set_viewport_size({"width": 1280, "height": height})
            page.goto(url + url_fragment)
            yield page
            assert console_messages == []
            assert requests == {url}

        yield open_page


@contextmanager
def launch_firefox(profile):
    """Yield `send_command(command, **parameters)`, a Marionette client. Playwright supports only its own Firefox."""
    executable = next(filter(None, map(shutil.which, ("firefox-esr", "firefox"))), None)
    if not executable:
        pytest.skip("no firefox on PATH; install it, such as with `apt-get install firefox-esr`")
    # Marionette itself turns off updates and telemetry. With port 0 it picks a free port, and writes that to a file.
    preferences = {
        "marionette.port": 0,
        "fission.autostart": False,  # This and the next two avoid starting processes that the test does not use.
        "dom.ipc.processPrelaunch.enabled": False,
        "extensions.webextensions.remote": False,
        "network.dns.disabled": True,
        "network.captive-portal-service.enabled": False,
        "network.connectivity-service.enabled": False,
    }
    lines = [f"user_pref({json.dumps(name)}, {json.dumps(value)});\n" for name, value in preferences.items()]
    (profile / "user.js").write_text("".join(lines))
    command = [executable, "--headless", "--offline", "--marionette", "--no-remote", "--profile", profile]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            port_file = profile / "MarionetteActivePort"
            wait_until(lambda: port_file.exists() and port_file.read_text(), timeout_seconds=60)
            address = ("127.0.0.1", int(port_file.read_text()))
            with socket.create_connection(address, timeout=60) as connection, connection.makefile("rb") as replies:

                def receive_message():
                    size = b"".join(iter(lambda: replies.read(1) or b":", b":"))
                    return json.loads(replies.read(int(size)))

                def send_command(command, **parameters):
                    message = json.dumps([0, 1, f"WebDriver:{command}", parameters]).encode()
                    connection.sendall(b"%d:%s" % (len(message), message))
                    _, _, error, result = receive_message()
                    assert error is None, error
                    return result.get("value") if isinstance(result, dict) else result

                receive_message()  # The handshake.
                send_command("NewSession")
                yield send_command
        finally:
            process.terminate()


def wait_until(condition, timeout_seconds=10):
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out waiting for the condition"
        time.sleep(0.05)


def wait_for_navigation(page):
    """Wait until the page has handled a URL change, which it does in a separate event loop task."""
    page.evaluate("new Promise(done => requestAnimationFrame(() => setTimeout(done)))")


def click_link(page, link):
    link.click()
    wait_for_navigation(page)


def get_match_count(page):
    """Return the displayed number of generations that match the filters."""
    return int(page.text_content("#count b").replace(",", ""))


def load_all_cards(page):
    while page.is_visible("#more"):
        page.click("#more")
    return page.locator("article").all()


def get_line_number(card):
    return int(card.locator(".line a").text_content().removeprefix("line ").replace(",", ""))


def is_in_viewport(locator):
    """Return whether the element is rendered, and lies entirely within the viewport."""
    box, viewport = locator.bounding_box(), locator.page.viewport_size
    return bool(box) and all(
        -1 <= box[start] <= viewport[size] + 1 - box[size] for start, size in (("x", "width"), ("y", "height"))
    )


def get_table_cells(page, table):
    script = "rows => rows.map(row => [...row.cells].map(cell => cell.textContent))"
    return page.locator(f"{table} tbody tr").evaluate_all(script)


def get_text(locator):
    return "".join(locator.all_text_contents())


def extract_pdf_text(pdf):
    """Return the words of `pdf` that lie within the page bounds, in content stream order."""
    if not shutil.which("pdftotext"):
        pytest.skip("no pdftotext on PATH; install it, such as with `apt-get install poppler-utils`")
    result = subprocess.run(["pdftotext", "-raw", "-", "-"], input=pdf, capture_output=True, check=True)
    return " ".join(unicodedata.normalize("NFKC", result.stdout.decode()).split())  # Firefox prints ligatures.
