"""The autoencoder of title embeddings that TIGER, LETTER and SETRec start from."""

from collections.abc import Sequence
from itertools import pairwise

from torch import nn


class Autoencoder(nn.Module):
    def __init__(self, width: int, hidden: Sequence[int], latent: int) -> None:
        super().__init__()
        sizes = [width, *hidden, latent]
        self.encoder, self.decoder = _perceptron(sizes), _perceptron(sizes[::-1])


def _perceptron(sizes: Sequence[int]) -> nn.Sequential:
    layers = [nn.Linear(*pair) for pair in pairwise(sizes)]
    for layer in layers:  # the default would shrink all items to nearly one point, and one code
        nn.init.kaiming_normal_(layer.weight)
        nn.init.zeros_(layer.bias)
    return nn.Sequential(*[part for layer in layers for part in (layer, nn.ReLU())][:-1])
