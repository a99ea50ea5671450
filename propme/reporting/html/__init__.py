"""The HTML report: a single file with a run's metrics and leaks.

`page` assembles it from `overview` (metrics) and `examples` (text). `leak_stats` counts the leaks in all results,
`rankings` ranks their sources, and `entries` serializes a generation using `word_diff`. An audit's pages have `audit`
(the verdict) and `audit_records` (text) instead of `examples`. `single_file` inlines the files in static/.
"""
