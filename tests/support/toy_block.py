"""An encoder block that voxmake does not ship: all that a new block needs besides its registry entry."""

from torch import nn


class ToyBlock(nn.Module):
    def __init__(self, settings):
        super().__init__()
        self.projection = nn.Linear(settings.width, settings.width)

    def forward(self, x, masks):
        return x + self.projection(x).tanh()
