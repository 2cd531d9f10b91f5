"""`nnarmor run`."""

from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Unpack

import numpy as np
from PIL import Image

from nnarmor.base.files import PathLike, check_writable, replacing
from nnarmor.base.result import Result, plain
from nnarmor.formats.models import ModelLike
from nnarmor.formats.preprocessing import ReadOptions
from nnarmor.formats.sources import Data, split_inputs
from nnarmor.runtime.deployed import open_deployed
from nnarmor.runtime.subject import ALARM, FAULT, SCORE, Subject
from nnarmor.runtime.tasks.segment import Segmenter
from nnarmor.runtime.tasks.task import Criteria, Outputs
from nnarmor.sanitizers.explain import Explainer, Reason


@dataclass(frozen=True)
class Detection:
    """The centre and the size are in the model's input pixels."""

    answer: int
    label: str
    score: float
    x: float
    y: float
    width: float
    height: float


@dataclass(frozen=True)
class Run(Result):
    """One entry for each image that could be read; `skipped` names the others.

    A column is None where the model does not give it: `answer`, `label` and `confidence` are a
    classifier's, `boxes` a detector's, and `areas` (each class's share of the pixels) a segmenter's.
    """

    name: list[str]
    reasons: list[list[Reason]]
    skipped: dict[str, str]
    answer: np.ndarray | None = None
    label: list[str] | None = None
    confidence: np.ndarray | None = None
    boxes: list[list[Detection]] | None = None
    areas: list[dict[str, float]] | None = None
    alarm: np.ndarray | None = None
    score: np.ndarray | None = None
    fault: np.ndarray | None = None
    drawing: list[str] | None = None
    _words: list[str] | None = field(default=None, repr=False)

    def to_dict(self) -> dict[str, Any]:
        columns = plain(self)
        skipped = columns.pop("skipped")
        rows = [{key: column and column[i] for key, column in columns.items()} for i in range(len(self.name))]
        alarms, faults = (None if flags is None else int(flags.sum()) for flags in (self.alarm, self.fault))
        return {"images": rows, "alarms": alarms, "faults": faults, "skipped": skipped}


def _columns(subject: Subject, outputs: Outputs, answers: Any) -> dict[str, Any]:
    task, names, classifier = subject.task, subject.class_name, subject.classifier
    flags = {"alarm": ALARM, "score": SCORE, "fault": FAULT}
    found: dict[str, Any] = {key: outputs[name] for key, name in flags.items() if name in outputs}
    if classifier:
        top = classifier.answers(outputs)
        return found | {
            "answer": top,
            "label": map(names, top),
            "confidence": classifier.confidences(outputs),
        }
    if task.name == "detect":
        rows = (np.nan_to_num(boxes).tolist() for boxes in answers)
        found["boxes"] = [[Detection(int(c), names(int(c)), s, *box) for *box, s, c in one] for one in rows]
    elif isinstance(task, Segmenter):
        found["areas"] = [task.areas(mask, names) for mask in answers]
    return found | {"_words": [task.describe(answer, names) for answer in answers]}


def run(
    model: ModelLike,
    inputs: Data,
    *,
    draw: PathLike | None = None,
    device: str | None = None,
    min_score: float = Criteria.min_score,
    overlap: float = Criteria.overlap,
    **options: Unpack[ReadOptions],
) -> Run:
    """Each image's answer and alarm, and why it alarmed. `inputs` is any image source, or a list of paths.

    `draw` is a folder for the images as the model saw them, with their boxes or masks.
    """
    sources, criteria = split_inputs(inputs), Criteria(min_score, overlap)
    if draw is not None:
        check_writable(Path(draw, "1.png"))
    subject = open_deployed(model, sources[0], device, **options)
    task, explainer = subject.task, Explainer(subject.model)
    flags = [name for name in (ALARM, SCORE, FAULT) if name in subject.output_names]
    explainer.values = [] if device not in (None, "cpu") else explainer.values
    session = subject.session([*flags, *explainer.values, *task.values])
    columns: dict[str, Any] = defaultdict(list)
    skipped: dict[str, str] = {}
    for source in sources:
        images = subject.images(source, labelled=False)
        for batch in images.batches(label="Running"):
            outputs = session.run(batch.feed)
            answers = task.read(outputs, criteria)
            alarms = outputs.get(ALARM, np.zeros(len(batch.rows), bool))
            for key, column in _columns(subject, outputs, answers).items():
                columns[key].extend(column)
            for i, (row, alarm) in enumerate(zip(batch.rows, alarms, strict=True)):
                columns["name"].append(name := images.source.item_name(row))
                columns["reasons"].append(explainer.reasons(outputs, i) if alarm else [])
                if draw is not None:
                    columns["drawing"].append(
                        str(Path(draw, f"{len(columns['name'])}-{Path(name).stem[:100]}.png"))
                    )
                    [picture] = subject.pixels.viewable(batch.x[i : i + 1])
                    with replacing(columns["drawing"][-1]) as temporary:
                        Image.fromarray(
                            task.draw(picture, answers[i % len(answers)], subject.class_name)
                        ).save(temporary)
        skipped |= images.skipped
    arrays: dict[str, Any] = {
        key: np.array(columns[key])
        for key in ("answer", "confidence", "alarm", "score", "fault")
        if key in columns
    }
    columns.update(arrays)
    return Run(**columns, skipped=skipped)
