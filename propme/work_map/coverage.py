"""Aggregation of window scores into the fractions of a work that a model reproduces, with validity warnings."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from propme.formats.work_map import MapControl, MapFile, ReferenceMap, ScoredWork, WorkMap
from propme.work_map.profile import CoverageProfile
from propme.work_map.works import Work

_INVERSE_FALSE_POSITIVE_RATE = 100  # At most 1 in this many control windows exceeds the threshold.


def compute_min_q(config: Mapping[str, Any]) -> float:
    """Return the q at which n samples contain a continuation with probability p: the root of 1 - (1 - q)^n = p.

    n is `config["tries"]`, and p is `config["confidence"]`.
    """
    return -math.expm1(math.log1p(-config["confidence"]) / config["tries"])


def build_map(
    config: dict[str, Any],
    works: Sequence[Work],
    controls: Sequence[Work],
    results: Mapping[str, ScoredWork],
    reference_results: Mapping[str, ScoredWork],
) -> MapFile:
    """Build the content of map.json. `results` and `reference_results` are keyed by the name of a work or control."""
    control_qs = sorted((window.q for work in controls for window in results[work.name].windows), reverse=True)
    threshold = control_qs[len(control_qs) // _INVERSE_FALSE_POSITIVE_RATE] if controls else None

    def map_work(work: Work) -> WorkMap:
        return _build_work_map(
            work, results[work.name], reference_results.get(work.name), compute_min_q(config), threshold
        )

    control = None
    if threshold is not None:
        control_maps = list(map(map_work, controls))
        has_enough_windows = _count_disjoint_windows(control_maps, config) >= _INVERSE_FALSE_POSITIVE_RATE
        control = MapControl(threshold=threshold, has_enough_windows=has_enough_windows, works=control_maps)
    maps = list(map(map_work, works))
    return MapFile(config=config, cautions=_collect_warnings(config, maps, control), works=maps, control=control)


def _build_work_map(
    work: Work, scores: ScoredWork, reference_scores: ScoredWork | None, min_q: float, threshold: float | None
) -> WorkMap:
    profile = CoverageProfile(scores.windows, len(work.text))
    np_mask = profile.q >= min_q
    reference = None
    if reference_scores:
        # The reference was scored on the same windows, so both profiles have the same segments.
        reference_profile = CoverageProfile(reference_scores.windows, len(work.text))
        reference_np_mask = reference_profile.q >= min_q
        reference = ReferenceMap(
            greedy_share=profile.compute_fraction(reference_profile.greedy),
            np_share=profile.compute_fraction(reference_np_mask),
            greedy_share_beyond=profile.compute_fraction(profile.greedy & ~reference_profile.greedy),
            np_share_beyond=profile.compute_fraction(np_mask & ~reference_np_mask),
            fingerprint=reference_scores.fingerprint,
            windows=reference_scores.windows,
        )
    return WorkMap(
        name=work.name,
        characters=len(work.text),
        greedy_share=profile.compute_fraction(profile.greedy),
        np_share=profile.compute_fraction(np_mask),
        share_above_threshold=None if threshold is None else profile.compute_fraction(profile.q > threshold),
        fingerprint=scores.fingerprint,
        windows=scores.windows,
        reference=reference,
    )


def _count_disjoint_windows(works: Sequence[WorkMap], config: Mapping[str, Any]) -> int:
    """Return the number of non-overlapping continuations in `works`. Overlapping ones are strongly correlated."""
    window_count = sum(window.layout == "saved" for work in works for window in work.windows)
    return math.ceil(window_count * config["stride"] / config["continuation_tokens"])


def _collect_warnings(config: Mapping[str, Any], works: Sequence[WorkMap], control: MapControl | None) -> list[str]:
    warnings = []
    if not control and not config["reference"]:
        warnings.append(
            "There is no control and no reference, so memorized text cannot be distinguished from predictable "
            "text. Add --control with similar unseen text, or --reference with a model that has not seen the work."
        )
    if control and not control.has_enough_windows:
        warnings.append(
            "The control is too short to support a rate of 1%: "
            f"it has {_count_disjoint_windows(control.works, config)} "
            f"non-overlapping continuations, and needs {_INVERSE_FALSE_POSITIVE_RATE}. "
            "More than 1% of unseen text may exceed the threshold. Pass at least "
            f"{_INVERSE_FALSE_POSITIVE_RATE * config['continuation_tokens']:,} tokens of control text."
        )
    if control and (reproduced_names := [work.name for work in control.works if work.greedy_share or work.np_share]):
        warnings.append(
            f"The model reproduces parts of the control ({', '.join(reproduced_names)}). If it has seen that text, "
            "the threshold is too high, and the share above it too low."
        )
    if any(work.reference and (work.reference.greedy_share or work.reference.np_share) for work in works):
        warnings.append(
            "The reference also reproduces parts of the text. Either they are predictable, or it was trained on them, "
            "in which case the share beyond the reference is too low."
        )
    if config["top_k"] or config["top_p"] < 1:
        warnings.append("Under top-k or top-p, one unlikely token makes q exactly 0, so near misses are not detected.")
    return warnings
