"""A report as one HTML page that needs nothing else, and may run no script but its own."""

import base64
import hashlib
from importlib.resources import files
from string import Template

from tensorsmith.base.text import as_html

RAMP = ((255, 244, 196), (250, 178, 84), (222, 78, 52), (104, 16, 64))  # from the least to the most


def filled_page(package: str, *, verdict: str, is_good: bool, **markup: str) -> str:
    """From the package's `page.html` and `page.js`. Text from a file must be escaped in `markup`."""
    script = (files(package) / "page.js").read_text("utf-8")
    return Template((files(__package__) / "page.html").read_text("utf-8")).substitute(
        verdict=as_html(verdict),
        mood="good" if is_good else "bad",
        ramp=",".join(f"rgb{colour}" for colour in RAMP),
        body=Template((files(package) / "page.html").read_text("utf-8")).substitute(markup),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
