"""`nnarmor train`."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

import onnx_ir as ir

from nnarmor.base.errors import warn
from nnarmor.base.files import PathLike, check_writable, replacing
from nnarmor.base.result import Result
from nnarmor.evaluation.proofs import Verification
from nnarmor.formats.exports import is_keras
from nnarmor.formats.models import ModelLike, fingerprint, save_model
from nnarmor.formats.preprocessing import ReadOptions
from nnarmor.formats.sources import Data
from nnarmor.runtime.subject import Subject, open_model
from nnarmor.sanitizers.insert import SanitizerRecord, strip

if TYPE_CHECKING:
    from nnarmor.certify import Domain, Property
    from nnarmor.certify.training.settings import Settings


@dataclass(frozen=True)
class Epoch:
    loss: float
    error: float  # of the logits that the loss was taken on: the worst case, or a mix with an attack


@dataclass(frozen=True)
class Trained(Result):
    """`validation` is what `verify` found on the validation images, if there were any."""

    settings: "Settings"
    images: int
    steps: int
    resumed_at: int
    processes: int
    history: list[Epoch]
    validation: Verification | None
    seconds: float
    skipped: dict[str, str]
    _model: ir.Model = field(repr=False)
    _source: Any = field(repr=False)
    _rank: int = field(repr=False)

    @property
    def module(self) -> Any:
        """The trained copy of a PyTorch module or a Keras model; None for an ONNX one."""
        return self._source

    def save(self, path: PathLike) -> None:
        """As ONNX, or a Keras model as `.keras` or `.h5`. Under torchrun, only the first process writes."""
        from nnarmor.certify.training.trainee import check_output

        as_keras = check_output(path, is_keras(self._source))
        if self._rank == 0 and as_keras:
            with replacing(path, Path(path).suffix.lower()) as temporary:
                self._source.save(temporary)
        elif self._rank == 0:
            save_model(self._model, path)


def train(
    model: ModelLike,
    data: Data,
    property: "str | Property",
    *,
    epochs: int | None = None,
    method: str = "mtl-ibp",
    domain: "str | type[Domain] | None" = None,
    from_scratch: bool = False,
    train_radius: float | None = None,
    robust_weight: float | None = None,
    learning_rate: float | None = None,
    weight_decay: float | None = None,
    batch_size: int | None = None,
    augment: str | Sequence[str] | None = None,
    clip: bool = True,
    validation: Data | None = None,
    checkpoint: PathLike | None = None,
    device: str = "cpu",
    seed: int = 0,
    **options: Unpack[ReadOptions],
) -> Trained:
    """Train a classifier so that `property` can be proved of it. The model that is given stays as it was.

    A run resumes from `checkpoint` if that file exists. `docs/certify.md` describes each option.
    """
    from nnarmor.certify.domains import find_domain
    from nnarmor.certify.properties import Property, on_pixels
    from nnarmor.certify.training.checkpoint import Checkpoint
    from nnarmor.certify.training.examples import Examples
    from nnarmor.certify.training.loop import run_training, team
    from nnarmor.certify.training.objective import Objective
    from nnarmor.certify.training.settings import choose_settings
    from nnarmor.certify.training.trainee import Trainee, own_copy
    from nnarmor.certify.verification.common import domain_name
    from nnarmor.evaluation.robustness import verify_images

    start, wanted = time.monotonic(), on_pixels(property, clip)
    chosen = find_domain(domain or ("box" if type(wanted).generators is Property.generators else "hybrid"))
    path = None if checkpoint is None else check_writable(checkpoint)
    with team(device) as crew:
        source = own_copy(model)
        loaded = open_model(model if source is None else source, data, options)
        if SanitizerRecord.find(loaded):
            warn("The model's sanitizers are removed, since they fit its old weights: harden it again.")
        strip(loaded)
        subject = Subject(loaded, data, **options)
        subject.need_classifier("train (for other models, use nnarmor.certify in your own loop)")
        images = subject.images(data, part="train")
        held_out = None if validation is None else subject.images(validation, part="val")
        if augment is None:
            augment = ["shift"] if subject.image.channels == 3 else []
        names = (
            tuple(name.strip() for name in augment.split(",")) if isinstance(augment, str) else tuple(augment)
        )
        described = str(wanted) + ("" if wanted.limits is not None else ", unclipped")
        settings = choose_settings(
            described, wanted.epsilon, len(images), domain_name(chosen), method, train_radius, robust_weight,
            weight_decay, learning_rate, batch_size, epochs, names, from_scratch, seed,
        )  # fmt: skip
        trainee = Trainee(subject, source, crew.device)
        examples = Examples(trainee.network, images)
        fresh = Checkpoint(model=fingerprint(loaded), data=examples.digest, settings=settings)
        objective = Objective(trainee.network, wanted, chosen, settings)
        state, first = run_training(objective, trainee.network.program, examples, fresh, path, crew)
    trained = trainee.finished()
    history = [Epoch(a / n, b / n) for a, b, n in zip(state.losses, state.wrong, state.seen, strict=True)]
    commonest = float(examples.labels.bincount().max()) / len(examples)
    if 1 - history[-1].error < commonest + 0.02:
        warn(
            "On its training images the model's worst case is no better than a constant answer: give more "
            "--epochs, a smaller radius or --from-scratch, and check the labels."
        )
    checked = None
    if held_out is not None and crew.rank == 0:
        final = Subject(trained.clone())
        checked = verify_images(
            final, held_out.read_with(final.pixels), wanted, None, None, False, "model", seed
        )
    seconds = time.monotonic() - start
    return Trained(
        settings, len(examples), state.step, first, crew.size, history, checked, seconds, images.skipped,
        trained, source, crew.rank,
    )  # fmt: skip
