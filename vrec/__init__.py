"""VRec and its yardsticks as a plain PyTorch library; `vrec_platform` runs them at scale."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from vrec.export import load as load


def __getattr__(name: str) -> Any:
    """`load` imports torch, which `vrec --help` must not wait for."""
    if name != "load":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from vrec.export import load

    return load
