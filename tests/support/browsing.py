"""A real browser, for the pages that we write."""

import shutil
from contextlib import contextmanager

import pytest
from selenium import webdriver
from selenium.webdriver.common.by import By

__all__ = ["By", "browser", "needs_browser"]

needs_browser = pytest.mark.skipif(not shutil.which("chromedriver"), reason="needs Chromium and its driver")


@contextmanager
def browser(page):
    options = webdriver.ChromeOptions()
    for argument in ("--headless", "--no-sandbox", "--disable-background-networking"):
        options.add_argument(argument)
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as driver:
        driver.get(page.as_uri())
        yield driver
