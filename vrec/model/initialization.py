"""The initial weights of the parts that VRec adds to a backbone."""

from torch import nn

_STANDARD_DEVIATION = 0.02


def initialize_like_backbone[Module: nn.Module](module: Module) -> Module:
    """Draw matrices from N(0, 0.02²) and zero the biases, as transformers does, and return `module`."""
    for parameter in module.parameters():
        if parameter.ndim > 1:
            nn.init.normal_(parameter, std=_STANDARD_DEVIATION)
        else:
            nn.init.zeros_(parameter)
    return module
