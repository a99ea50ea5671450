"""Determinism of the report's rankings."""

from types import SimpleNamespace

from propme.reporting.html.rankings import Ranking


def test_ranking_counts_follow_setting_order():
    settings = [f"setting-{index}" for index in range(12)]
    origins = [SimpleNamespace(source="corpus", setting=setting, line_index=0, tokens=50) for setting in settings * 2]
    (row,) = Ranking(origins, "source").to_dict(SimpleNamespace(mask_identifier=str))["rows"]
    assert list(row["generations"].items()) == [(setting, 1) for setting in settings]
