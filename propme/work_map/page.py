"""The HTML page of a map: the reproduced fractions, and each work's text shaded by q."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from propme.formats.work_map import MapFile, WorkMap
from propme.reporting.html.single_file import render_page
from propme.work_map.coverage import compute_min_q
from propme.work_map.profile import CoverageProfile, count_decades, to_log_scale
from propme.work_map.table import build_table, format_np_label, format_percent
from propme.work_map.works import Work

_NOTICE = "This page contains the full text of each work. To share the results without the text, use map.png."


class SegmentStyle(NamedTuple):
    """The display attributes of one text segment. map.js reads the fields by name."""

    height: float  # q on the log scale, from 0 to 1.
    greedy: bool
    extracted: bool  # By greedy decoding or (n, p)-extraction.
    explanation: str


def render_map_page(result: MapFile, works: Sequence[Work]) -> str:
    """Return the HTML of map.html. `works` holds the texts of `result.works`, in the same order."""
    decade_count = count_decades(result)
    guide_lines = {format_np_label(result): compute_min_q(result.config)}
    if result.control:
        guide_lines["threshold"] = result.control.threshold
    data = {
        "facts": _format_metadata(result),
        "cautions": result.cautions,
        "table": build_table(result),
        "decades": decade_count,
        "lines": {name: float(to_log_scale(np.array(q), decade_count)) for name, q in guide_lines.items()},
        "works": [
            _build_work_data(result, work_map, work.text) for work_map, work in zip(result.works, works, strict=True)
        ],
    }
    title = f"What {result.config['model']} gives back"
    return render_page("map.html", ["page.css", "map.css"], ["dom.js", "map.js"], data, title=title, notice=_NOTICE)


def _format_metadata(result: MapFile) -> dict[str, str]:
    config = result.config
    layouts = dict.fromkeys(window.layout for work in result.works for window in work.windows)
    return {
        "Window": "{prefix_tokens} + {continuation_tokens} tokens, every {stride}".format(**config),
        "Layouts tried": ", ".join(layouts),
        "Sampling": "temperature {temperature}, top-k {}, top-p {top_p}".format(config["top_k"] or "off", **config),
        "Reference": config["reference"]["model"] if config["reference"] else "none",
        "Threshold": "at most 1% of the control's windows pass it" if result.control else "none, with no control",
    }


def _build_work_data(result: MapFile, work: WorkMap, text: str) -> dict[str, Any]:
    profile = CoverageProfile(work.windows, work.characters)
    reference_profile = CoverageProfile(work.reference.windows, work.characters) if work.reference else None
    decade_count = count_decades(result)

    # Merge adjacent segments with equal styles, to limit the number of DOM elements for a book.
    segments, segment_index = [], 0
    for style, group in itertools.groupby(_iter_segment_styles(result, profile, reference_profile)):
        start, segment_index = profile.boundaries[segment_index], segment_index + len(list(group))
        segments.append(
            {"text": text[start : profile.boundaries[segment_index]], "at": int(start) / len(text), **style._asdict()}
        )
    return {
        "name": work.name,
        "opening": _build_summary(result, work),
        "strip": profile.compute_bin_heights(decade_count).round(2).tolist(),
        "greedyStrip": profile.downsample(profile.greedy).tolist(),
        "referenceStrip": reference_profile and reference_profile.compute_bin_heights(decade_count).round(2).tolist(),
        "stretches": segments,
    }


def _build_summary(result: MapFile, work: WorkMap) -> list[dict[str, str]]:
    """Return the summary sentences for `work`, each split into a leading percentage and the remaining text."""
    np_description = "{tries:,} samples draw out with a probability of at least {confidence}".format(**result.config)
    sentences = {
        f"of {work.name} is written by greedy decoding.": work.greedy_share,
        f"lies in passages that {np_description}.": work.np_share,
        "is written greedily, beyond the reference.": work.reference.greedy_share_beyond if work.reference else None,
        "is above the control's threshold.": work.share_above_threshold,
    }
    return [
        {"share": format_percent(fraction), "rest": predicate}
        for predicate, fraction in sentences.items()
        if fraction is not None
    ]


def _iter_segment_styles(
    result: MapFile, profile: CoverageProfile, reference_profile: CoverageProfile | None
) -> Iterator[SegmentStyle]:
    decade_count, min_q = count_decades(result), compute_min_q(result.config)
    heights = to_log_scale(profile.q, decade_count).tolist()
    for index, (q, height) in enumerate(zip(profile.q.tolist(), heights, strict=True)):
        greedy = bool(profile.greedy[index])
        explanation = _format_tooltip(q, greedy, decade_count)
        if reference_profile and not math.isnan(q):
            tooltip = _format_tooltip(reference_profile.q[index], reference_profile.greedy[index], decade_count)
            explanation += f". The reference: {tooltip}"
        yield SegmentStyle(round(height, 2), greedy, greedy or q >= min_q, explanation)


def _format_tooltip(q: float, greedy: bool, decade_count: int) -> str:
    if math.isnan(q):
        return "The opening is only ever a prefix, so it is not tested"
    q_text = f"q = {q:.2g}" if q > 10.0**-decade_count else f"q ≤ 1e-{decade_count}"
    return f"{q_text}, written greedily" if greedy else q_text
