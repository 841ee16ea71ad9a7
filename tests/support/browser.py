"""The console in headless Chromium."""

import os
import shutil
import socket
from contextlib import contextmanager

from selenium import webdriver
from selenium.webdriver.common.by import By

from tests.support.waiting import eventually


class Console:
    def __init__(self, driver):
        self.driver = driver

    def texts(self, selector):
        script = "return [...document.querySelectorAll(arguments[0])].map(e => e.textContent)"
        return self.driver.execute_script(script, selector)

    def wait_for(self, selector, text=""):
        return eventually(lambda: [each for each in self.texts(selector) if text in each], 30)

    def find(self, selector):
        return self.driver.find_element(By.CSS_SELECTOR, selector)

    def type(self, selector, text):
        self.find(selector).clear()
        self.find(selector).send_keys(text)


@contextmanager
def open_console():
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "run it by test_console.py"
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    options.set_capability("goog:loggingPrefs", {"browser": "WARNING"})
    for argument in ["--headless", "--disable-gpu", *["--no-sandbox"] * (os.geteuid() == 0)]:
        options.add_argument(argument)
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as driver:
        yield Console(driver)
