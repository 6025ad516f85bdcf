"""Turning a trained module into one that only ranks."""

from typing import Any

import torch
from torch import Tensor, nn

_FEWEST_WEIGHTS_TO_PACK = 2**16


def rows_at_once(chosen: int | None, device_type: str) -> int:
    """A GPU spends a small batch's time on launching kernels, so it gets larger ones."""
    return chosen or (512 if device_type == "cuda" else 64)


def ready_for_inference(module: nn.Module, device: torch.device, dtype: torch.dtype) -> None:
    """In place, and for good: the module can no longer train."""
    cast_parameters(module, dtype)
    module.to(device).eval()
    if (
        device.type == "cpu"
        and (dtype == torch.float32 or has_bf16_products())
        and torch.backends.mkldnn.is_available()
    ):
        for name, layer in list(module.named_modules()):
            if type(layer) is nn.Linear and layer.weight.numel() >= _FEWEST_WEIGHTS_TO_PACK:
                module.set_submodule(name, _PackedLinear(layer))
        for name, layer in list(module.named_modules()):
            if _FusedSwiglu.fits(layer):
                module.set_submodule(name, _FusedSwiglu(layer))


def cast_parameters(module: nn.Module, dtype: torch.dtype) -> None:
    """Parameters only, as DeepSpeed does: rotary frequencies and counts need their precision."""
    for parameter in module.parameters():
        # Weights that are mapped from a file lie at any address, and BLAS rounds differently by alignment.
        parameter.data = parameter.data.to(dtype, copy=True)


def has_bf16_products() -> bool:
    return torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()


class _PackedLinear(nn.Module):
    """A linear layer that keeps its weight in oneDNN's layout, rather than converting it at every call."""

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self._weight, self._bias = torch.ops.mkldnn._reorder_linear_weight(layer.weight.detach()), layer.bias

    def forward(self, features: Tensor, activation: str = "none") -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(features, self._weight, self._bias, activation, [], "")

    def times(self, features: Tensor, factors: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise.binary(features, factors, self._weight, self._bias, "mul")


class _FusedSwiglu(nn.Module):
    """The feed-forward block of Llama and Qwen, with its activation and its gate inside the products."""

    def __init__(self, block: Any) -> None:
        super().__init__()
        self.gate, self.up, self.down = block.gate_proj, block.up_proj, block.down_proj

    @staticmethod
    def fits(block: Any) -> bool:
        packed = isinstance(getattr(block, "gate_proj", None), _PackedLinear)
        return packed and block.config.hidden_act == "silu"

    def forward(self, features: Tensor) -> Tensor:
        return self.down(self.up.times(features, self.gate(features, "swish")))
