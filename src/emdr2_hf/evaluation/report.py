"""An evaluation's findings: as values, as text, and as a page."""

import json
from pathlib import Path
from typing import Any

from emdr2_hf._files import StrPath
from emdr2_hf.evaluation.display import findings_text
from emdr2_hf.evaluation.files import require_writable, write_whole
from emdr2_hf.evaluation.pages import notebook_cell, whole_page


class EvaluationReport:
    """What `evaluate_model` found. It prints as tables, and shows itself in a notebook.

    Attributes:
        scores: "exact_match", "f1" and each "recall@k", from 0 to 1.
        intervals: the 95% interval of each.
        kinds: by the kind of question, how many whole answers are `right`, `wrong` and `declined`.
        compared: by the name of a baseline or another run, its `scores`, its `intervals` and the `paired` tests.
        errors: by their kind, the `count` of the wrong answers and the first five as `examples`.
        answers: for every `question`, the `answer` as a person gets it, its `outcome`, any `error`, and its sources.
        stages: with a re-ranker, the `scores` and `intervals` of "the first stage" and of "all the terms".
        sweep: by K, the `scores` and `intervals` when so many passages are read.
        confidence: for a model that has one, the `calibration_error`, the `thresholds` and the `curves`; else empty.
        notes: sentences on the questions, such as how many were left out of recall.
    """

    def __init__(self, findings: dict[str, Any], log: Path | None = None) -> None:
        self._findings, self._log = findings, log
        self.scores: dict[str, float] = findings["scores"]
        self.intervals: dict[str, list[float]] = findings["intervals"]
        self.compared: dict[str, dict[str, Any]] = findings["compared"]
        self.kinds: dict[str, dict[str, int]] = findings["kinds"]
        self.errors: dict[str, dict[str, Any]] = findings["errors"]
        self.answers: list[dict[str, Any]] = findings["answers"]
        self.stages: dict[str, dict[str, Any]] = findings["stages"]
        self.confidence: dict[str, Any] = findings["confidence"]
        self.notes: list[str] = findings["notes"]
        self.sweep: dict[int, dict[str, Any]] = {int(k): row for k, row in findings["sweep"].items()}

    def __repr__(self) -> str:
        return findings_text(self._findings)

    def to_dict(self) -> dict[str, Any]:
        """Plain values that `json.dumps` accepts."""
        return dict(self._findings)

    def save(self, path: StrPath) -> None:
        """Write one self-contained page that lists every question, and the same findings beside it as .json.

        Args:
            path: the page's file. It has plots if the `plots` extra is installed.

        Example:
            >>> evaluate_model(model, "questions.csv").save("report.html")
        """
        page = Path(path)
        require_writable([page, page.with_suffix(".json")], [])
        write_whole(page.with_suffix(".json"), [json.dumps(self._findings, indent=2), "\n"])
        write_whole(page, [whole_page(self._findings, self._log), "\n"])

    def _repr_html_(self) -> str:
        return notebook_cell(self._findings, self._log)
