"""Running a Hugging Face decoder layer on packed tokens: eagerly, compiled, or with recomputation.

A layer is a pure function of its input and its `LayerCache`, so one compiled graph serves every layer, pass
and shape. Attention goes through transformers' public interface, and the model's own code is unchanged.
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from vrec.model.attention import AttentionMetadata, attend
from vrec.model.graphs import require_close
from vrec.model.kv_cache import KeyValueCache, LayerCache

_ATTENTION_NAME = "vrec_tree"
_RECOMPILE_LIMIT = 64  # counted over all models of a process, which a study reuses for many

type LayerFunction = Callable[..., tuple[Tensor, Tensor, Tensor]]

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class PassContext:
    """What the decoder hands down to each of its layers."""

    metadata: AttentionMetadata
    cache: KeyValueCache
    compiler: LayerCompiler | None
    recompute: bool


def install_tree_attention(language_model: Any) -> list[nn.Module]:
    """Make the decoder layers of `language_model` accept a `PassContext`, and return them."""
    from transformers import AttentionInterface
    from transformers.modeling_layers import GradientCheckpointingLayer

    AttentionInterface.register(_ATTENTION_NAME, _attend_in_layer)
    language_model.set_attn_implementation(_ATTENTION_NAME)
    layers: list[Any] = [
        module for module in language_model.modules() if isinstance(module, GradientCheckpointingLayer)
    ]
    for index, layer in enumerate(layers):
        layer.__class__, layer.cache_index = _get_tree_layer_class(layer.__class__), index
    return layers


@cache
def _get_tree_layer_class(base: Any) -> type:
    class TreeLayer(base):
        stock_forward = base.forward

        def forward(
            self, states: Tensor, *args: Any, context: PassContext | None = None, **kwargs: Any
        ) -> Any:
            if context is None:
                return self.stock_forward(states, *args, **kwargs)
            inputs = (self, states, context.cache.get_layer(self.cache_index), context.metadata, args, kwargs)
            run = _run_layer if context.compiler is None else context.compiler.get_function(*inputs)
            if context.recompute:
                run = partial(checkpoint, run, use_reentrant=False, preserve_rng_state=False)
            states, keys, values = run(*inputs)
            context.cache.append(self.cache_index, keys, values)
            return states

    TreeLayer.__name__ = base.__name__
    return TreeLayer


def _run_layer(
    layer: Any, states: Tensor, past: LayerCache, metadata: AttentionMetadata, args: Any, kwargs: Any
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the layer's output [1, N, d], and the keys and values of its N tokens."""
    computed: list[Tensor] = []
    output = layer.stock_forward(states, *args, **kwargs, tree=(past, metadata, computed))
    return output, computed[0], computed[1]


def _attend_in_layer(
    module: Any, queries: Tensor, keys: Tensor, values: Tensor, mask: None, *, tree: Any, **options: Any
) -> tuple[Tensor, None]:
    past, metadata, computed = tree
    queries, keys, values = (tensor[0].transpose(0, 1) for tensor in (queries, keys, values))
    computed.extend([keys, values])
    keys, values = past.extend(keys, values)
    return attend(queries, keys, values, metadata, options.get("scaling"))[None], None


class LayerCompiler:
    """Compiles `_run_layer`, checks it against the eager layer, and falls back to that on any failure."""

    def __init__(self, backend: str) -> None:
        self._backend = backend
        self._checked_variants: set[tuple[bool, ...]] = set()
        self.failure: str | None = None

    def get_function(self, layer: nn.Module, states: Tensor, past: LayerCache, *others: Any) -> LayerFunction:
        """Return the function to call with these arguments."""
        variant = (torch.is_grad_enabled(), states.requires_grad, past.keys[-1].requires_grad)
        if self.failure is None and variant not in self._checked_variants:
            try:
                self._check(layer, states, past, *others)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # a compiler and its kernels raise errors of any type
                self._disable(error)
            self._checked_variants.add(variant)
        return self._run_compiled if self.failure is None else _run_layer

    def _check(self, layer: nn.Module, states: Tensor, past: LayerCache, *others: Any) -> None:
        results = []
        for run in (_run_layer, self._run_compiled):
            result = {"layer output": run(layer, states, past, *others)[0]}
            if states.requires_grad:
                loss = result["layer output"].float().square().mean()
                result["layer input gradient"] = torch.autograd.grad(loss, states)[0]
            results.append({name: tensor.detach() for name, tensor in result.items()})
        require_close(*results)

    def _run_compiled(
        self, layer: nn.Module, states: Tensor, past: LayerCache, metadata: AttentionMetadata, *others: Any
    ) -> tuple[Tensor, Tensor, Tensor]:
        if past.slots is None:  # one block, so that the number of earlier passes causes no recompilation
            past = LayerCache((torch.cat(past.keys),), (torch.cat(past.values),), None)
        try:
            with (
                torch._dynamo.config.patch(recompile_limit=_RECOMPILE_LIMIT, specialize_float=True),
                # Otherwise, sizes that happen to be equal in the first call are assumed to stay equal.
                torch.fx.experimental._config.patch(use_duck_shape=False),  # type: ignore[attr-defined]
            ):
                return _compile_layer(self._backend)(layer, states, past, metadata, *others)
        except (torch._dynamo.exc.TorchDynamoException, torch._dynamo.exc.FailOnRecompileLimitHit) as error:
            self._disable(error)
        return _run_layer(layer, states, past, metadata, *others)

    def _disable(self, error: Exception) -> None:
        self.failure = f"{type(error).__name__}: {error}"
        logger.warning("Decoder layers run eagerly, because compilation failed. %s", self.failure)


@cache
def can_compile(device_type: str, backend: str) -> bool:
    """Return whether this machine compiles a trivial kernel, and log why not."""
    try:
        probe = torch.compile(lambda values: values + torch.compiler.is_compiling(), backend=backend)
        return bool(probe(torch.zeros(2, device=device_type)).all())
    except torch._dynamo.exc.TorchDynamoException as error:
        logger.warning("Decoder layers run eagerly, because this machine cannot compile. %s", error)
        return False


@cache
def _compile_layer(backend: str) -> LayerFunction:
    return torch.compile(_run_layer, fullgraph=True, dynamic=True, backend=backend)
