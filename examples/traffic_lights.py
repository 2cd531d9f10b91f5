"""A convolutional detector with three outputs, as in PaRoT's traffic-light study, on drawn scenes.

For each cell of a 4×4 grid it says whether a light is there, its colour, and its place in the cell.
"""

import torch
from digits import EPOCHS
from torch import nn
from torch.nn import functional

from nnarmor.certify import Ball, Box

RADIUS = 0.02
LAMPS = torch.tensor([[1, 0.1, 0.1], [1, 0.7, 0], [0.1, 1, 0.3]])


def scenes(count):
    x, cell = 0.4 * torch.rand(count, 3, 32, 32), torch.randint(16, (count,))
    colour, place = torch.randint(3, (count,)), torch.randint(5, (count, 2))
    for image, at, lamp, (down, across) in zip(x, cell, colour, place, strict=True):
        top, left = at // 4 * 8 + down, at % 4 * 8 + across
        image[:, top : top + 4, left : left + 4] = LAMPS[lamp, :, None, None]
    present = functional.one_hot(cell, 16).reshape(count, 1, 4, 4).float()
    colours, places = colour[:, None, None].expand(-1, 4, 4), place[..., None, None].expand(-1, -1, 4, 4) / 4
    return x, present, colours, places


class Detector(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, 16, 2, 2), nn.ReLU(), nn.Conv2d(16, 32, 4, 4), nn.ReLU())
        self.heads = nn.ModuleList(nn.Conv2d(32, width, 1) for width in (1, 3, 2))

    def forward(self, x):
        features = self.body(x)
        return tuple(head(features) for head in self.heads)


def loss(found, colour, place, present, colours, places):
    at_light = functional.cross_entropy(colour, colours, reduction="none") + (place - places).square().sum(1)
    return (
        4 * functional.binary_cross_entropy_with_logits(found, present) + at_light[present[:, 0] > 0].mean()
    )


model, steps = Detector(), 20 * EPOCHS
optimiser = torch.optim.Adam(model.parameters(), 0.01)
for step in range(steps):
    x, *truth = scenes(32)
    found, colour, place = Ball(RADIUS * min(1, 2 * step / steps)).of(Box, x).transform(model)
    worst = found.adversary(truth[0]), colour.adversary(truth[1]), place.farthest(truth[2])
    optimiser.zero_grad()
    (loss(*model(x), *truth) + loss(*worst, *truth)).backward()
    optimiser.step()

x, present, colours, _ = scenes(500)
found, colour, _ = Ball(RADIUS).of(Box, x.double()).transform(model.eval(), rounding=True)
seen = (found.adversary(present) > 0) == (present > 0)
read = (colour.adversary(colours).argmax(1) == colours) | (present[:, 0] == 0)
print(f"certified: {(seen[:, 0] & read).flatten(1).all(1).float().mean():.3f}")
