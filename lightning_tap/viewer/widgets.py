"""Text on the page, and its style."""

from bokeh.models import Div

from lightning_tap.analysis.report.document import STYLE
from lightning_tap.read import html

# A progress bar takes no room, so that the plots don't move under the pointer. It fades in late,
# so that quick work doesn't flash.
_STYLE = """
:host { font-size: 13px; color: #30343b; position: relative; flex-shrink: 0 !important }
:host > div { display: block !important }
h1 { font-size: 18px } h3 { font-size: 14px; overflow-wrap: anywhere }
h3 span.faint, h1 span.faint { font-weight: normal; margin-left: .5em }
p.note, p.bad { margin: .3rem 0; overflow-wrap: anywhere }
table { margin: .2rem 0 .5rem } td, th { padding-right: .8rem }
progress { position: absolute; right: 0; top: -16px; height: 12px; animation: appear .4s }
@keyframes appear { 0%, 70% { opacity: 0 } }
"""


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
    """Return the HTML of a paragraph. The tone is "faint", "note" or "bad"."""
    return f'<p class="{tone}">{html.text(text)}</p>'
