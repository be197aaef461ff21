"""Driving the viewer in a real Chromium, with the mouse and the keyboard."""

import io
import os
import shutil
from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

CHROMIUM = os.environ.get("CHROMIUM") or shutil.which("chromium")
_FLAGS = (
    "--disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync"
)
_VIEW = "name => Bokeh.index.query_one(view => view.model.name == name)"
expect.set_options(timeout=60_000)


@contextmanager
def chromium():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=_FLAGS.split())


class Tab:
    """A page of the viewer. Points on a chart are given in the units of its axes."""

    def __init__(self, browser, width=1600, height=1500):
        self.page = browser.new_page(viewport={"width": width, "height": height})
        self.errors, self.requests = [], []
        self.page.on("pageerror", self.errors.append)
        self.page.on("dialog", self.errors.append)
        self.page.on("request", lambda request: self.requests.append(request.url))

    def shows(self, text):
        expect(self.page.get_by_text(text).first).to_be_visible()

    def row(self, layer):
        return self.page.get_by_role("button", name=layer, exact=True).first

    def settle(self):
        """Wait until nothing is being read, and all is drawn."""
        expect(self.page.locator("progress")).to_have_count(0)
        # Bokeh never settles the promise of a chart that is removed while it waits to be painted.
        self.page.evaluate(
            "Promise.race([Bokeh.index.roots[0].ready, new Promise(end => setTimeout(end, 1000))])"
        )

    def ask(self, chart, expression):
        """Evaluate JavaScript on a chart's `view`, once the chart is there."""
        self.page.wait_for_function(f"name => !!({_VIEW})(name)", arg=chart, timeout=60_000)
        return self.page.evaluate(f"name => (view => {expression})(({_VIEW})(name))", chart)

    def point(self, chart, x, y=None):
        """Return where a point is in the window. Without `y`, it is at half the chart's height."""
        self.settle()
        self.page.locator(f".bk-Figure.{chart}").scroll_into_view_if_needed()
        down = "view.frame.bbox.vcenter" if y is None else f"view.frame.y_scale.compute({y})"
        corner = "view.el.getBoundingClientRect()"
        across = f"view.frame.x_scale.compute({x})"
        return self.ask(chart, f"[{corner}.left + {across}, {corner}.top + {down}]")

    def click(self, *point):
        self.page.mouse.click(*self.point(*point))

    def drag(self, chart, start, end):
        self.page.mouse.move(*self.point(chart, *start))
        self.page.mouse.down()
        self.page.mouse.move(*self.point(chart, *end), steps=3)
        self.page.mouse.up()

    def tooltip(self, *point):
        """Hover over a point, and return the values in its tooltip."""
        values = self.page.locator(".bk-tooltip-row-value:visible")
        self.page.mouse.move(0, 0)
        expect(values).to_have_count(0)
        for _ in range(100):
            self.page.mouse.move(*self.point(*point))
            self.page.wait_for_timeout(50)
            if texts := values.all_inner_texts():
                return [text.strip() for text in texts]
            self.page.mouse.move(0, 0)
        raise AssertionError(f"there is no tooltip at {point}")

    def color(self, *point):
        """Return the color on the screen at a point."""
        from PIL import Image  # matplotlib brings it

        x, y = self.point(*point)
        self.page.mouse.move(0, 0)
        shot = self.page.screenshot(clip={"x": int(x), "y": int(y), "width": 1, "height": 1})
        return "#{:02x}{:02x}{:02x}".format(*Image.open(io.BytesIO(shot)).getpixel((0, 0)))
