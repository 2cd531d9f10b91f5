"""The report page: one section for each result, from the template of the same name."""

from collections import Counter
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

import matplotlib as mpl
from jinja2 import Environment, PackageLoader, StrictUndefined

from nnarmor.base.files import PathLike, write_text
from nnarmor.base.result import Result
from nnarmor.evaluation.tally import SetResult
from nnarmor.report import figures

_TITLES = {
    "evaluation": "Sanitizer report",
    "verification": "Robustness report",
    "campaign": "Fault campaign",
    "diagnostics": "Diagnostics",
    "fuzzing": "Fuzzing report",
    "protection": "Protection report",
}


def _by_fault(sets: Sequence[SetResult]) -> dict[str, list[SetResult]]:
    return {one.fault: [other for other in sets if other.fault == one.fault] for one in sets if one.fault}


def _tally(*columns: Sequence[Any]) -> list[tuple[tuple[Any, ...], int]]:
    return sorted(Counter(zip(*columns, strict=True)).items(), key=lambda item: (item[0][0], -item[1]))


def write_report(path: PathLike, model: str, **sections: Result) -> None:
    templates = Environment(
        loader=PackageLoader("nnarmor.report"), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    templates.globals.update(figures=figures, by_fault=_by_fault, tally=_tally, titles=_TITLES)
    with mpl.rc_context(figures.STYLE):  # type: ignore[arg-type]
        page = templates.get_template("report.html").render(
            model=model, sections=list(sections), version=version("nnarmor"), **sections
        )
    write_text(path, page)
