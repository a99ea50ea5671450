"""Self-contained HTML pages: styles, scripts and data are inlined, and a CSP blocks all other resources."""

import base64
import hashlib
import html
from collections.abc import Sequence
from pathlib import Path
from string import Template
from typing import Any

import msgspec

from propme.formats.marker import HTML_COMMENT, add_marker_comment
from propme.runtime.terminal import escape_control_characters


def render_page(template_name: str, styles: Sequence[str], scripts: Sequence[str], data: Any, **texts: str) -> str:
    """Return the HTML page built from `template_name`, `styles` and `scripts` in static/, with `data` as JSON.

    Each of `texts` is escaped and substituted for the placeholder of the same name.
    """
    style, script = "\n".join(map(_read_static_file, styles)), "\n".join(map(_read_static_file, scripts))
    policy = (
        f"default-src 'none'; style-src {_compute_csp_hash(style)}; script-src {_compute_csp_hash(script)}; "
        "img-src data:; base-uri 'none'; form-action 'none'; require-trusted-types-for 'script'"
    )
    page = Template(_read_static_file(template_name)).substitute(
        {name: html.escape(escape_control_characters(text)) for name, text in texts.items()},
        policy=policy,
        style=style,
        script=script,
        data=encode_script_json(data).decode(),
    )
    return add_marker_comment(page, HTML_COMMENT)


def encode_script_json(value: Any) -> bytes:
    """Encode `value` as JSON, escaping control characters, and "<", which could close the enclosing script element."""
    return msgspec.json.encode(_escape_control_characters(value)).replace(b"<", rb"\u003c")


def _escape_control_characters(value: Any) -> Any:
    """Escape control characters in every string of `value`. Pre-encoded `msgspec.Raw` values are unchanged."""
    if isinstance(value, dict):
        return {_escape_control_characters(key): _escape_control_characters(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_escape_control_characters(item) for item in value]
    return escape_control_characters(value) if isinstance(value, str) else value


def _read_static_file(name: str) -> str:
    return Path(__file__).with_name("static").joinpath(name).read_text("utf-8")


def _compute_csp_hash(code: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(code.encode()).digest()).decode()}'"
