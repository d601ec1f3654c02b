"""Real Chromium, where it is installed."""

import shutil
from contextlib import asynccontextmanager

import pytest
from playwright.async_api import async_playwright, expect

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "google-chrome", "chromium-browser"))), None)
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
needs_chromium = pytest.mark.skipif(CHROMIUM is None, reason="needs Chromium")
expect.set_options(timeout=20_000)


@asynccontextmanager
async def new_page(allowed, **options):
    """Afterwards: nothing broke the policy or threw, and every request began with one of `allowed`."""
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=CHROMIUM, args=QUIET)
        page, faults, requested = await browser.new_page(**options), [], []
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda said: faults.append(said.text) if "Policy" in said.text else None)
        page.on("request", lambda request: requested.append(request.url))
        yield page
        await browser.close()
    assert faults == []
    assert [url for url in requested if not url.startswith(allowed)] == []
