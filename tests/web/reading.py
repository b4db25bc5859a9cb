"""What a page says."""

import html
import json
import re


def text_of(markup):
    visible = re.sub(r"<(style|title)>.*?</\1>", "", markup, flags=re.DOTALL)
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", visible)).split())


def links_of(markup):
    return [html.unescape(link) for link in re.findall(r'<[^>]* (?:href|src)="([^"]*)"', markup)]


def figure_of(markup):
    return json.loads(html.unescape(re.search(r'data-figure="([^"]*)"', markup)[1]))
