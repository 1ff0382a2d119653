"""A page that needs no other file: its data, and the code from `page/` that draws it."""

import base64
import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cache
from pathlib import Path
from string import Template
from typing import Any

from kairkit.core.files import atomic_write, patiently
from kairkit.run.report.records import to_json


def write_page(path: Path, data: Mapping[str, Any], parts: Sequence[str]) -> None:
    """`parts` are the page's scripts and styles, besides those that every page has."""
    names = ("page.css", "elements.js", "charts.js", *parts)
    style, script = ("\n".join(_source(name) for name in names if name.endswith(kind)) for kind in (".css", ".js"))
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    text = to_json(data).replace("<", "\\u003c")  # with no "<" in it, no text can end the element that holds it
    page = Template(_source("page.html")).substitute(style=style, script=script, digest=digest, data=text)
    with atomic_write(path, durable=False) as file:
        file.write(page.encode())


def page_data(path: Path) -> dict[str, Any]:
    page = patiently(Path.read_text, path, "utf-8")
    found = re.search(r'<script id="data" type="application/json">([^<]*)</script>', page)
    if found is None:
        raise ValueError(f"{path} is not a run report.")
    return json.loads(found[1])


def now() -> str:
    return datetime.now().astimezone().strftime("%Y-%m-%d %H:%M %z")


@cache
def _source(name: str) -> str:
    return patiently(Path.read_text, Path(__file__).with_name("page") / name, "utf-8")
