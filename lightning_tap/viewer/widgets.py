"""Text on the page, and the boxes that lay it out."""

from typing import Any

from bokeh.models import Div, Pane

from lightning_tap.analysis.report.document import STYLE
from lightning_tap.read import html

# A progress bar takes no room, so that the plots don't move under the pointer. It fades in late,
# so that quick work doesn't flash.
_STYLE = """
:host { font-size: 13px; color: #30343b; position: relative }
:host > div { display: block !important }
h1 { font-size: 18px } h3 { font-size: 14px; overflow-wrap: anywhere }
h3 span.faint, h1 span.faint { font-weight: normal; margin-left: .5em }
p.note, p.bad { margin: .3rem 0; overflow-wrap: anywhere }
table { margin: .2rem 0 .5rem } td, th { padding-right: .8rem }
progress { position: absolute; right: 0; top: -16px; height: 12px; animation: appear .4s }
@keyframes appear { 0%, 70% { opacity: 0 } }
"""


def box(*elements: Any, css: str = "", visible: bool = True) -> Pane:
    """Stack elements, or arrange them as some CSS says.

    Inside Bokeh's rows and columns, any change of a text would lay out every plot of the page anew.
    """
    return Pane(elements=list(elements), stylesheets=[css], visible=visible)


def line(*elements: Any) -> Pane:
    """Put controls side by side, in as many lines as they need."""
    return box(*elements, css=":host { display: flex; flex-wrap: wrap; align-items: end }")


def text_box(text: str = "") -> Div:
    """Make a box for HTML, in which dollar signs are not taken for formulas."""
    style = [STYLE, _STYLE]
    return Div(
        text=text, disable_math=True, stylesheets=style, sizing_mode="stretch_width", margin=0
    )


def heading(title: str, remark: str = "") -> str:
    """Return the HTML of a heading, with a remark beside it."""
    return f'<h3>{html.text(title)}<span class="faint">{html.text(remark)}</span></h3>'


def message(text: object, tone: str = "faint") -> str:
    """Return the HTML of a paragraph. The tone is "faint", "note", "bad" or empty."""
    return f'<p class="{tone}">{html.text(text)}</p>'
