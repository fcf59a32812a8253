import base64
import re
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pytest

from edgejscc.evaluation.report import render_page
from edgejscc.evaluation.results import Chart, Curve, Gallery
from edgejscc.tables import Column, Table
from edgejscc.tasks.base import Heatmap, Thumbnail

pytest.importorskip("matplotlib")
TEXT = '_<b id="x">$\\frac{$ & 海'


class ParsedPage(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.attributes, self.texts = [], []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.attributes += attributes

    def handle_data(self, text):
        self.texts.append(text)


def test_page_escapes_text_and_is_self_contained():
    sections = [
        Table(TEXT, [Column("name", TEXT)], [{"name": TEXT}], [TEXT]),
        Gallery(TEXT, {TEXT: [(TEXT, Thumbnail(np.zeros((4, 4, 3), np.uint8), TEXT))]}),
        Chart(TEXT, "x", "y", {"": [Curve(TEXT, TEXT, [1, 2], [3, 4], [0.1, 0.1])]}),
        Heatmap(TEXT, "x", "y", [TEXT, "other"], [[0.75, 0.25], [0, 1]]),
    ]
    html = render_page(TEXT, [(TEXT, TEXT)], sections)
    parsed = ParsedPage(html)
    assert parsed.texts.count(TEXT) == 14
    assert not {"id", "href"} & {name for name, _ in parsed.attributes}
    assert [value[:11] for name, value in parsed.attributes if name == "src"] == ["data:image/"] * 3
    chart, heatmap = (
        [text.strip() for text in ElementTree.fromstring(base64.b64decode(svg)).itertext()]
        for svg in re.findall(r'svg\+xml;base64,([^"]+)', html)
    )
    assert TEXT in chart
    assert {TEXT, "0.75"} <= set(heatmap)
