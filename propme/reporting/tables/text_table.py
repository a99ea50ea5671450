"""A table of strings, formatted for a terminal, Markdown or LaTeX with special characters escaped."""

import re
from collections.abc import Collection
from typing import NamedTuple

from propme.analysis.estimates import Estimate, build_footnotes
from propme.analysis.style import format_interval
from propme.runtime.terminal import to_single_line
from propme.runtime.text_columns import format_columns

_LATEX_ESCAPES = {
    **{char: "\\" + char for char in "#$%&_{}"},
    # Braces prevent ligatures, and parsing as an argument of a preceding line break.
    **{char: "{" + char + "}" for char in "[]*-"},
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
    "†": r"\dag{}",
    "‡": r"\ddag{}",
}


class TextTable(NamedTuple):
    """A table of strings with a title and a footnote."""

    title: str
    cells: list[list[str]]  # The first row is the header.
    footnote: str

    @classmethod
    def from_cells(
        cls, title: str, cells: list[list[str]], estimates: Collection[Estimate], explanation: str = ""
    ) -> "TextTable":
        """Return a table of `cells`, with the title suffix and footnotes that `estimates` require."""
        return cls(
            f"{title}, with 95% intervals" if any(estimate.interval for estimate in estimates) else title,
            [[*map(to_single_line, row)] for row in cells],
            to_single_line(" ".join([explanation, *build_footnotes(estimates)]).strip()),
        )

    def to_text(self) -> str:
        lines = ["  " + line.rstrip() for line in format_columns(self.cells)]
        return "\n".join([self.title, *lines, self.footnote]).rstrip()

    def to_markdown(self) -> str:
        header, *body = self.cells
        rows = ("| " + " | ".join(map(escape_markdown, row)) + " |" for row in (header, ["---"] * len(header), *body))
        return "\n\n".join([f"**{self.title}**", "\n".join(rows), escape_markdown(self.footnote)]).rstrip()

    def to_latex(self) -> str:
        header, *body = (" & ".join(map(_escape_latex, row)) + r" \\" for row in self.cells)
        caption = _escape_latex(f"{self.title}. {self.footnote}".strip())
        lines = [r"\begin{table}", r"\centering\footnotesize", rf"\caption{{{caption}}}"]
        lines += [r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%"]  # Shrinks only a wide table.
        lines += [rf"\begin{{tabular}}{{{'l' * len(self.cells[0])}}}", r"\toprule", header, r"\midrule", *body]
        return "\n".join([*lines, r"\bottomrule", r"\end{tabular}}", r"\end{table}", ""])


def format_cell(estimate: Estimate) -> str:
    """Format `estimate` as "value [low, high]", omitting an absent or uninformative interval."""
    if estimate.interval is None or estimate.too_few_leaks:
        return estimate.text
    return f"{estimate.text} {format_interval(estimate.interval)}"


def escape_markdown(text: str) -> str:
    """Escape the Markdown and HTML syntax in `text`."""
    return re.sub(r"[\\`*_|$~:@]|\](?=[(\[])", r"\\\g<0>", text).replace("&", "&amp;").replace("<", "&lt;")


def _escape_latex(text: str) -> str:
    def escape_char(char: str) -> str:
        if char in _LATEX_ESCAPES or char <= "ÿ":
            return _LATEX_ESCAPES.get(char, char)
        return rf"\ifdefined\Uchar {char}\else{{[}}U+{ord(char):04X}{{]}}\fi{{}}"  # pdfLaTeX fails on most of these.

    return "".join(map(escape_char, text))
