"""The table of a map's fractions, which the terminal and the page both show."""

from propme.formats.work_map import MapFile, WorkMap


def format_percent(fraction: float) -> str:
    """Format `fraction` as a percentage. A small nonzero value, such as one passage of a book, becomes "<0.1%"."""
    return "<0.1%" if 0 < fraction < 0.001 else f"{fraction:.1%}"


def format_np_label(result: MapFile) -> str:
    """Return the label of (n, p)-extraction with the n and p of `result`."""
    return "n={tries} p={confidence}".format(**result.config)


def build_table(result: MapFile) -> list[list[str]]:
    """Return a header row, then a row of formatted fractions for each work, reference and control of `result`."""
    rows = [["share of characters", "greedy", format_np_label(result)]]
    for work in result.works:
        rows.append(_format_work_row(work.name, work))
        if reference := work.reference:
            rows.append(_format_row("  the reference", reference.greedy_share, reference.np_share))
            rows.append(_format_row("  beyond it", reference.greedy_share_beyond, reference.np_share_beyond))
    if result.control:
        rows[0].append(f"q > {result.control.threshold:.2g}")
        rows += [_format_work_row(f"{work.name} (control)", work) for work in result.control.works]
    return [row + [""] * (len(rows[0]) - len(row)) for row in rows]


def _format_work_row(label: str, work: WorkMap) -> list[str]:
    return _format_row(label, work.greedy_share, work.np_share, work.share_above_threshold)


def _format_row(label: str, *fractions: float | None) -> list[str]:
    return [label, *(format_percent(fraction) for fraction in fractions if fraction is not None)]
