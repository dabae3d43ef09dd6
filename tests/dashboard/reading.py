"""Reading a page as its visitor would: as text, rows and links."""

import re
from html.parser import HTMLParser
from xml.etree.ElementTree import TreeBuilder

_VOID = {"br", "img", "input", "link", "meta"}


class _Parser(HTMLParser):
    def __init__(self):
        super().__init__()
        self.builder = TreeBuilder()

    def handle_starttag(self, tag, attrs):
        self.builder.start(tag, {name: value or "" for name, value in attrs})
        if tag in _VOID:
            self.builder.end(tag)

    def handle_endtag(self, tag):
        assert self.builder.end(tag).tag == tag, f"</{tag}> closes another element"

    def handle_data(self, data):
        self.builder.data(data)


def text_of(element):
    return " ".join(" ".join(element.itertext()).split())


class Page:
    def __init__(self, response):
        self.status, self.html = response.status_code, response.text
        parser = _Parser()
        parser.feed(self.html)
        self.root = parser.builder.close()
        self.text = text_of(self.root.find(".//main"))

    def texts(self, path):
        return [text_of(element) for element in self.root.iterfind(f".//{path}")]

    @property
    def rows(self):
        """The table's rows, by heading."""
        headings = self.texts("th")
        return [
            dict(zip(headings, map(text_of, row), strict=True))
            for row in self.root.iterfind(".//tbody/tr")
        ]

    def link(self, text):
        return next((a.get("href") for a in self.root.iter("a") if text_of(a) == text), None)

    def actions(self, button):
        """Where the forms that have this button post to."""
        forms = self.root.iterfind(".//form[@method='post']")
        return [form.get("action") for form in forms if button in map(text_of, form.iter("button"))]


def count_of(page):
    return int(re.match(r"[\d,]+", [*page.texts("header/h2"), "0"][0])[0].replace(",", ""))
