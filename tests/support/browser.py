"""The console in headless Chromium."""

import os
import shutil
from contextlib import contextmanager, suppress

from selenium import webdriver
from selenium.webdriver.common.by import By

from tests.support.isolation import check_isolated
from tests.support.waiting import eventually


class Console:
    def __init__(self, driver):
        self.driver = driver

    def open(self, url):
        self.driver.get("about:blank")  # or a change of the fragment alone would load nothing
        self.driver.get_log("browser")
        self.driver.get(url)

    def run(self, script, *arguments):
        return self.driver.execute_script(script, *arguments)

    def search(self, query, **settings):
        for name, value in settings.items():
            self.type(f"[name={name}]", str(value))
        self.type("#query", f"{query}\n")

    def wait_for_hits(self, ids):
        with suppress(AssertionError):
            eventually(lambda: self.texts(".id") == ids, 30)
        assert self.texts(".id") == ids, self.texts("#hits")

    def value(self, selector):
        return self.find(selector).get_property("value")

    def texts(self, selector):
        script = "return [...document.querySelectorAll(arguments[0])].map(e => e.textContent)"
        return self.run(script, selector)

    def wait_for(self, selector, text=""):
        return eventually(lambda: [each for each in self.texts(selector) if text in each], 30)

    def find(self, selector):
        return self.driver.find_element(By.CSS_SELECTOR, selector)

    def type(self, selector, text):
        self.find(selector).clear()
        self.find(selector).send_keys(text)


@contextmanager
def open_console():
    check_isolated()
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    options.accept_insecure_certs = True  # the tests sign their own
    options.set_capability("goog:loggingPrefs", {"browser": "WARNING"})
    for argument in ["--headless", "--disable-gpu", *["--no-sandbox"] * (os.geteuid() == 0)]:
        options.add_argument(argument)
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as driver:
        yield Console(driver)
