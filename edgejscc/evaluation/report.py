"""A self-contained HTML report, with no scripts and no external resources."""

from __future__ import annotations

import base64
import io
from collections.abc import Iterable
from html import escape

from PIL import Image

from edgejscc.evaluation.charts import render_chart
from edgejscc.evaluation.results import Chart, Gallery
from edgejscc.tables import Table
from edgejscc.tasks.base import Heatmap, Thumbnail
from edgejscc.tasks.reconstruction.metric import THUMBNAIL_SIZE

Section = Table | Chart | Heatmap | Gallery
_CONTENT_SECURITY_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2128; background: #fff;
  max-width: 90rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere }
h1 { font-size: 1.6rem } h3 { font-size: 1rem; margin: 1rem 0 .4rem }
h2 { font-size: 1.2rem; margin-top: 2.2rem; border-bottom: 1px solid #d0d7de }
dl { display: grid; grid-template-columns: max-content 1fr; gap: .1rem 1.2rem }
dt, figcaption, .note { color: #57606a } dd { margin: 0 } .note { margin: .3rem 0 }
.scroll { overflow: auto; max-height: 42rem; margin-bottom: .6rem }
table { border-collapse: collapse; font-size: .87rem; font-variant-numeric: tabular-nums }
th, td { padding: .15rem .55rem; text-align: left; white-space: nowrap }
th { position: sticky; top: 0; background: #e6eaef } tr:nth-child(even) { background: #f6f8fa }
.number { text-align: right }
.chart { width: 100%; max-width: 68rem; max-height: 50rem; object-fit: contain }
.images { display: grid; grid-template-columns: repeat(auto-fill, 224px); gap: .6rem }
figure { margin: 0 } figure img { width: 100%; display: block }
figure img.small { image-rendering: pixelated } figcaption { font-size: .8rem }
@media print { .scroll { max-height: none } figure, .chart { break-inside: avoid } }
"""


def render_page(
    title: str, description: Iterable[tuple[str, str]], sections: Iterable[Section]
) -> str:
    """Return the page, with `description` as a list of (name, text). All text is escaped."""
    lines = [
        '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f'<meta http-equiv="Content-Security-Policy" content="{_CONTENT_SECURITY_POLICY}">',
        f"<title>{escape(title)}</title>\n<style>{_STYLE}</style>\n<h1>{escape(title)}</h1>\n<dl>",
        *(f"<dt>{escape(name)}</dt><dd>{escape(value)}</dd>" for name, value in description),
        "</dl>",
    ]
    for section in sections:
        lines.append(f"<h2>{escape(section.title)}</h2>")
        if isinstance(section, Table):
            lines.append(_render_table(section))
        elif isinstance(section, Gallery):
            lines.append(_render_gallery(section))
        else:
            lines.append(
                _render_image(render_chart(section, "svg"), "svg+xml", section.title, "chart")
            )
    return "\n".join([*lines, "</html>", ""])


def _render_table(table: Table) -> str:
    def render_row(tag: str, texts: Iterable[str]) -> str:
        cells = (
            f'<{tag} class="{"number" if column.format else "text"}">{escape(text)}</{tag}>'
            for column, text in zip(table.columns, texts, strict=True)
        )
        return f"<tr>{''.join(cells)}</tr>"

    lines = [
        '<div class="scroll"><table>',
        render_row("th", (column.title for column in table.columns)),
    ]
    lines += [*(render_row("td", texts) for texts in table.format_rows()), "</table></div>"]
    return "\n".join([*lines, *(f'<p class="note">{escape(note)}</p>' for note in table.notes)])


def _render_gallery(gallery: Gallery) -> str:
    lines = []
    for title, thumbnails in gallery.rows.items():
        lines.append(f'<h3>{escape(title)}</h3>\n<div class="images">')
        lines += [*(_render_thumbnail(name, thumbnail) for name, thumbnail in thumbnails), "</div>"]
    return "\n".join(lines)


def _render_thumbnail(name: str, thumbnail: Thumbnail) -> str:
    file = io.BytesIO()
    Image.fromarray(thumbnail.pixels).save(file, "PNG")
    css_class = "small" if thumbnail.pixels.shape[1] <= THUMBNAIL_SIZE else "large"
    caption = f"{escape(name)}<br><b>{escape(thumbnail.caption)}</b>"
    image = _render_image(file.getvalue(), "png", name, css_class)
    return f"<figure>{image}<figcaption>{caption}</figcaption></figure>"


def _render_image(content: bytes, media_subtype: str, alt_text: str, css_class: str) -> str:
    source = f"data:image/{media_subtype};base64,{base64.b64encode(content).decode()}"
    return f'<img class="{css_class}" alt="{escape(alt_text)}" src="{source}">'
