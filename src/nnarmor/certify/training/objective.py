"""The loss of one batch.

paper:    CE(f(x)) + λ CE(worst logits)                    (Ayers et al., equation 11)
mtl-ibp:  CE((1 - α) f(attack) + α worst logits)           (De Palma et al.)

The worst logits are the bounds on each class's lead over the true one.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from nnarmor.certify.domains.domain import Domain
from nnarmor.certify.frontends import margins
from nnarmor.certify.network import Network
from nnarmor.certify.program import Draws
from nnarmor.certify.properties import Property
from nnarmor.certify.search import log_odds, search
from nnarmor.certify.training.settings import Settings


class Objective(torch.nn.Module):
    """A module, so that DistributedDataParallel can average its gradients."""

    def __init__(self, network: Network, wanted: Property, domain: type[Domain], settings: Settings) -> None:
        super().__init__()
        self._network, self._property, self._domain, self._settings = network, wanted, domain, settings
        used = {id(tensor): tensor for tensor in network.program.constants.values()}.values()
        self.weights = torch.nn.ParameterList(w for w in used if w.requires_grad)

    def forward(
        self, x: Tensor, labels: Tensor, others: Sequence[Tensor], ramp: float, rng: torch.Generator
    ) -> tuple[Tensor, Tensor]:
        """The loss, and the logits that it was taken on last."""
        network, settings, draws = self._network, self._settings, Draws()
        weight, size = settings.robust_weight, ramp * settings.train_radius
        bounded = bool(size and settings.method != "plain")
        if not bounded or settings.method == "paper" or network.program.is_training:
            clean = network.logits(x, others, draws, update=True)
        if not bounded:
            return cross_entropy(clean, labels), clean
        region = self._property.region(x, size)
        worst = -margins(network.bound(region.of(self._domain), others, draws), labels)
        if settings.method == "paper":
            return cross_entropy(clean, labels) + ramp * weight * cross_entropy(worst, labels), worst
        if weight < 1:

            def harm(point: Tensor) -> Tensor:
                return log_odds(network.logits(point, others, draws), labels, soft=True)

            attacked = search(region, harm, 1, rng, keep_best=False)[0]
            worst = torch.lerp(network.logits(attacked, others, draws), worst, weight)
        return cross_entropy(worst, labels), worst
