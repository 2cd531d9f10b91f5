"""The report page."""

from importlib.metadata import version

import matplotlib as mpl
from jinja2 import Environment, PackageLoader, StrictUndefined

from nnarmor.base.files import PathLike, write_text
from nnarmor.evaluation.summary import Evaluation
from nnarmor.evaluation.tally import SetResult
from nnarmor.report import figures


def write_report(evaluation: Evaluation, path: PathLike) -> None:
    templates = Environment(
        loader=PackageLoader("nnarmor.report"), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    camera: dict[str, list[SetResult]] = {}
    for one in evaluation.sets:
        if one.fault:
            camera.setdefault(one.fault, []).append(one)
    sets = [one for one in evaluation.sets if not one.fault]
    middling = [levels[len(levels) // 2] for levels in camera.values()]
    with mpl.rc_context(figures.STYLE):  # type: ignore[arg-type]
        page = templates.get_template("report.html").render(
            e=evaluation,
            sets=sets,
            camera=camera,
            drawn=[one for one in sets if one.images],
            middling=middling,
            figures=figures,
            version=version("nnarmor"),
        )
    write_text(path, page)
