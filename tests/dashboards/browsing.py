"""What a visitor does and sees, for the tests that drive a browser."""

import os
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

from playwright.sync_api import expect


def settled(tab, title):
    expect(tab.locator(".fs-top h2")).to_have_text(title)
    tab.wait_for_selector("[data-test-script-state=notRunning]")
    expect(tab.locator("[data-stale=true]")).to_have_count(0)
    expect(tab.get_by_test_id("stException")).to_have_count(0, timeout=1)


def go(tab, title):
    tab.get_by_test_id("stTopNavLink").filter(has_text=title).last.click()
    settled(tab, title)


def selection(tab):
    return {name: values[0] for name, values in parse_qs(urlsplit(tab.url).query).items()}


def headline(tab):
    return tab.locator(".fs-headline").first


def centre(locator, across=0.5, down=0.5):
    locator.scroll_into_view_if_needed()
    box = locator.bounding_box()
    return box["x"] + across * box["width"], box["y"] + down * box["height"]


def screenshot(tab, name):
    """Only with SCREENSHOTS=DIR in the environment. Every test takes one as it ends."""
    if folder := os.environ.get("SCREENSHOTS"):
        tab.screenshot(path=Path(folder) / f"{name}.png")


def visit(tab, url, title):
    tab.goto(url)
    settled(tab, title)


def tile(tab, name):
    return tab.locator(".fs-tile", has=tab.locator(".fs-name", has_text=name))


def choose(tab, label, option):
    tab.get_by_role("combobox", name=label).fill(option)
    tab.get_by_role("option", name=option).first.click()


def plotted(tab, number=0):
    """The traces and the layout of a chart, once it has been drawn."""
    plot = tab.locator(".js-plotly-plot:has(.cartesianlayer .subplot)").nth(number)
    return plot.evaluate("plot => JSON.parse(JSON.stringify({data: plot.data, layout: plot.layout}))")


def shaded(tab, number=0):
    """From and to, as times of day."""
    shapes = plotted(tab, number)["layout"].get("shapes", [])
    return [(one["x0"][11:19], one["x1"][11:19]) for one in shapes if one["type"] == "rect"]
