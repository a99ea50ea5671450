"""The map from works to output files: score the windows with the model and its reference, and write the results."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from propme import __version__
from propme.config.work_map import MapSettings, NpExtractionSettings
from propme.formats.marker import write_marked_json
from propme.formats.work_map import MapFile, MapPaths, MapWindow
from propme.generation.local.model import LocalModel
from propme.runtime.fingerprints import compute_fingerprint
from propme.runtime.fs import atomic_outputs, write_text
from propme.runtime.journal import Journal
from propme.work_map.coverage import build_map
from propme.work_map.page import render_map_page
from propme.work_map.plot import save_plot
from propme.work_map.scoring import WindowScorer, select_quantization
from propme.work_map.windows import build_window_sets
from propme.work_map.works import Work


@dataclass(frozen=True, kw_only=True)
class MapJob:
    """The inputs of map_work.py."""

    works: list[Work]
    controls: list[Work]
    model_name: str
    revision: str | None
    reference_name: str | None
    reference_revision: str | None
    selects_quantization: bool  # By the loss on `works`. Otherwise the model stays as `load_model` returns it.
    batch_size: int | None
    settings: MapSettings
    np_settings: NpExtractionSettings
    load_model: Callable[[str, str | None], LocalModel]  # Takes a name and a revision.

    def write_map(self, paths: MapPaths, cached_windows: dict[str, list[MapWindow]]) -> MapFile:
        """Score the windows that are not in `cached_windows` or the journal, write `paths`, and return the map."""
        model, settings = self.load_model(self.model_name, self.revision), self.settings
        work_windows = {work.name: build_window_sets(work, model.tokenizer, settings) for work in self.works}
        control_windows = {work.name: build_window_sets(work, model.tokenizer, settings) for work in self.controls}
        if self.selects_quantization:
            select_quantization(model, [window_set for sets in work_windows.values() for window_set in sets])
        config: dict[str, Any] = {"propme_version": __version__, "model": self.model_name, "revision": self.revision}
        config |= {**model.metadata, "reference": None, **settings.to_dict(), **self.np_settings.to_dict()}

        with Journal(paths.results, compute_fingerprint(model.identity, settings.to_dict(), self.works)) as journal:
            scorer = WindowScorer(journal, cached_windows, settings, self.batch_size)
            scores, reference_scores = scorer.score_works(model, work_windows | control_windows, "Scoring"), {}
            if self.reference_name:
                reference = self.load_model(self.reference_name, self.reference_revision)
                config["reference"] = {"model": self.reference_name, "revision": self.reference_revision}
                config["reference"] |= reference.metadata
                reference_scores = scorer.score_works(reference, work_windows, "Reference")
            result = build_map(config, self.works, self.controls, scores, reference_scores)
            with atomic_outputs() as outputs:
                save_plot(result, outputs.stage(paths.plot))
                write_text(outputs.stage(paths.page), render_map_page(result, self.works))
                write_marked_json(outputs.stage(paths.results), result)
        return result
