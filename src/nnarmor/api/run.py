"""`nnarmor run`."""

from dataclasses import dataclass
from typing import Any, Unpack

import numpy as np

from nnarmor.base.result import Result, plain
from nnarmor.formats.models import ModelLike
from nnarmor.formats.preprocessing import ReadOptions
from nnarmor.formats.sources import Data, split_inputs
from nnarmor.runtime.subject import ALARM, SCORE, open_subject
from nnarmor.sanitizers.explain import Explainer, Reason


@dataclass(frozen=True)
class Run(Result):
    """One entry for each image that could be read; `skipped` names the others.

    `answer`, `label` and `confidence` are None unless the model is a classifier, and `alarm` and
    `score` unless it is hardened.
    """

    name: list[str]
    answer: np.ndarray | None
    label: list[str] | None
    confidence: np.ndarray | None
    alarm: np.ndarray | None
    score: np.ndarray | None
    reasons: list[list[Reason]]
    skipped: dict[str, str]

    def to_dict(self) -> dict[str, Any]:
        columns = plain(self)
        skipped = columns.pop("skipped")
        rows = [{key: column and column[i] for key, column in columns.items()} for i in range(len(self.name))]
        return {
            "images": rows,
            "alarms": None if self.alarm is None else int(self.alarm.sum()),
            "skipped": skipped,
        }


def run(model: ModelLike, inputs: Data, **options: Unpack[ReadOptions]) -> Run:
    """Each image's answer and alarm, and why it alarmed. `inputs` is any image source, or a list of paths."""
    sources = split_inputs(inputs)
    subject = open_subject(model, sources[0], **options)
    classifier, explainer = subject.classifier, Explainer(subject.model)
    wanted = [ALARM, SCORE, *explainer.values] if subject.hardened else []
    session = subject.session([*wanted, classifier.logits] if classifier else wanted or None)
    columns: dict[str, list[Any]] = {key: [] for key in ("answer", "confidence", "alarm", "score")}
    names: list[str] = []
    reasons: list[list[Reason]] = []
    skipped: dict[str, str] = {}
    for source in sources:
        images = subject.images(source, labelled=False)
        for batch in images.batches(label="Running"):
            outputs = session.run(batch.feed)
            names += [images.source.item_name(row) for row in batch.rows]
            alarms = outputs.get(ALARM, np.zeros(len(batch.rows), bool))
            reasons += [explainer.reasons(outputs, row) if alarm else [] for row, alarm in enumerate(alarms)]
            if classifier:
                columns["answer"].append(classifier.answers(outputs))
                columns["confidence"].append(classifier.confidences(outputs))
            if subject.hardened:
                columns["alarm"].append(alarms)
                columns["score"].append(outputs[SCORE])
        skipped |= images.skipped
    answer, confidence, alarm, score = (
        np.concatenate(parts) if parts else None for parts in columns.values()
    )
    label = None if answer is None else [subject.class_name(index) for index in answer]
    return Run(names, answer, label, confidence, alarm, score, reasons, skipped)
