"""A Hugging Face decoder that runs on packed tokens and a tree-shaped cache."""

import math
import threading
import weakref
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vrec.errors import SettingError
from vrec.model.attention import build_attention_metadata
from vrec.model.batch import Shapes
from vrec.model.graphs import Function, GraphRunner
from vrec.model.kv_cache import CacheBuffers, InferenceCache, KeyValueCache, TrainingCache
from vrec.model.layers import LayerCompiler, PassContext, install_tree_attention
from vrec.model.loading import require_support
from vrec.tensors import Tensors, sharing_copy

if TYPE_CHECKING:
    from transformers import PreTrainedModel

# Token counts that an inference pass is padded to. A larger pass keeps a GPU busy without a graph.
_GRAPH_TOKEN_COUNTS = (16, 64, 128, 256, 512, 768, 1024)
_MIN_GRAPH_GROUPS, _MIN_GRAPH_KEYS = 2, 256
_STATIC_KEY_COPIES = 8  # a group of 64 prompt tokens gathers about 512 padded keys
_EAGER_ACTIVATION_RATIO = 1.7  # eager layers also keep the intermediate results that compilation fuses


@dataclass(frozen=True)
class Execution:
    """How the passes of a backbone run. A CPU defaults to none of these options, and a GPU to all."""

    static: bool = False  # lay attention out for padding to static shapes
    compile_backend: str | None = None
    capture: bool = False  # pad small inference passes, and replay them as CUDA graphs


COMPILE_BACKEND = "inductor"
_CUDA_EXECUTION = Execution(static=True, compile_backend=COMPILE_BACKEND, capture=True)


class _Runtime:
    """The state that depends on a backbone's device: compiled layers, graphs, and the graphs' cache."""

    def __init__(self, execution: Execution, device: torch.device) -> None:
        self.execution, self.device = execution, device
        self.compiler = LayerCompiler(execution.compile_backend) if execution.compile_backend else None
        self.graphs = GraphRunner(device)
        self.buffers: CacheBuffers | None = None
        self.buffers_lock = threading.Lock()

    def __deepcopy__(self, memo: dict[int, Any]) -> _Runtime:
        return _Runtime(self.execution, self.device)


class Backbone(nn.Module):
    """The decoder without its output layer."""

    def __init__(self, language_model: PreTrainedModel, dropout: float = 0.0) -> None:
        super().__init__()
        config = language_model.config
        require_support(config.to_dict(), str(language_model.name_or_path))
        layers = install_tree_attention(language_model)
        self.decoder: Any = language_model.base_model
        self.dropout = dropout
        self.width: int = config.hidden_size
        self.max_positions: int = config.max_position_embeddings
        self._layer_count, self._head_count = len(layers), config.num_attention_heads
        self._key_head_count = getattr(config, "num_key_value_heads", self._head_count)
        self._head_width = getattr(config, "head_dim", self.width // self._head_count)
        # A layer keeps about the input and the output of each of its matrices for the backward pass.
        self._layer_activation_count = sum(
            sum(weight.shape)
            for name, weight in layers[0].named_parameters()
            if weight.ndim == 2 and ".lora_" not in name
        )
        self._recomputes = False
        self._execution: Execution | None = None
        self._runtime: _Runtime | None = None

    @property
    def device(self) -> torch.device:
        return self.decoder.get_input_embeddings().weight.device

    @property
    def execution(self) -> Execution:
        return self._execution or (_CUDA_EXECUTION if self.device.type == "cuda" else Execution())

    @execution.setter
    def execution(self, execution: Execution) -> None:
        self._execution = execution

    @property
    def runtime(self) -> _Runtime:
        runtime, execution, device = self._runtime, self.execution, self.device
        if runtime is None or (runtime.execution, runtime.device) != (execution, device):
            runtime = self._runtime = _Runtime(execution, device)
        return runtime

    def checkpoint_activations(self) -> None:
        self._recomputes = True

    def require_positions(self, positions: np.ndarray) -> None:
        if positions.max() >= self.max_positions:
            raise SettingError(
                f"data.history_length: a row has {positions.max() + 1} tokens, and the backbone has only "
                f"{self.max_positions} positions. Lower it, or model.prompt.max_title_tokens."
            )

    def embed(self, tokens: Tensor) -> Tensor:
        return F.dropout(self.decoder.get_input_embeddings()(tokens), self.dropout, self.training)

    def create_cache(self, embeddings: Tensor) -> KeyValueCache:
        """Return an empty cache for a batch whose first pass reads `embeddings`."""
        padding = embeddings.new_zeros(2, self._key_head_count, self._head_width)
        if torch.is_grad_enabled():
            # As differentiable as later blocks, so that the first pass needs no compiled graph of its own.
            return TrainingCache(self._layer_count, padding + 0 * embeddings[0, 0])
        runtime = self.runtime
        # Graphs are bound to one set of buffers. A second live batch gets its own, and runs without graphs.
        if not (runtime.execution.capture and runtime.buffers_lock.acquire(blocking=False)):
            return InferenceCache(CacheBuffers(self._layer_count, padding))
        runtime.buffers = runtime.buffers or CacheBuffers(self._layer_count, padding)
        cache = InferenceCache(runtime.buffers)
        weakref.finalize(cache, runtime.buffers_lock.release)
        return cache

    def forward(self, embeddings: Tensor, indices: Tensors, cache: KeyValueCache) -> Tensor:
        """Run one pass, and add its keys and values to `cache`.

        Args:
            embeddings: The packed inputs [N, d].
            indices: The tensors of this pass from `TokenTree.add_pass`, without their name prefix.

        Returns:
            The final states [N, d].
        """
        inputs = indices | {"embeddings": embeddings}
        run_pass = partial(
            self._run_pass, cache, self.runtime.compiler if self.execution.compile_backend else None
        )
        if not isinstance(cache, InferenceCache):
            return run_pass(inputs)["states"]
        try:
            with torch.inference_mode():  # the buffers and the graphs' inputs outlive the caller's mode
                return self._run_inference_pass(run_pass, inputs, cache)
        except torch.OutOfMemoryError:
            if cache.buffers is self.runtime.buffers:  # they may have grown only in part
                self.runtime.graphs.clear()
                self.runtime.buffers = None
            raise

    def _run_inference_pass(self, run_pass: Function, inputs: Tensors, cache: InferenceCache) -> Tensor:
        runtime, token_count = self.runtime, len(inputs["slots"])
        buffers_moved, has_graphs = cache.reserve(token_count), cache.buffers is runtime.buffers
        if has_graphs and buffers_moved:
            runtime.graphs.clear()
        if not has_graphs or token_count > _GRAPH_TOKEN_COUNTS[-1]:
            return run_pass(inputs)["states"]
        outputs = runtime.graphs.run(run_pass, inputs, _get_graph_shapes(inputs), size=0)
        return outputs["states"][:token_count].clone()

    def _run_pass(self, cache: KeyValueCache, compiler: LayerCompiler | None, inputs: Tensors) -> Tensors:
        embeddings = inputs["embeddings"]
        metadata = build_attention_metadata(
            inputs,
            cache.begin_pass(inputs["slots"]),
            self._head_count,
            self._key_head_count,
            embeddings.dtype,
        )
        output = self.decoder(
            # A view would give the first layer a compiled graph of its own.
            inputs_embeds=embeddings[None].clone() if compiler else embeddings[None],
            position_ids=inputs["positions"][None],
            use_cache=False,
            context=PassContext(metadata, cache, compiler, self._recomputes and torch.is_grad_enabled()),
        )
        return {"states": output.last_hidden_state[0]}

    @property
    def cache_width(self) -> int:
        """The keys and values that one token adds to the cache, over all layers."""
        return 2 * self._layer_count * self._key_head_count * self._head_width

    def estimate_training_activations(self) -> int:
        """Return the values that one token keeps for the backward pass."""
        is_compiled = self.execution.compile_backend is not None
        per_layer = self._layer_activation_count * (1 if is_compiled else _EAGER_ACTIVATION_RATIO)
        if self._recomputes:
            return math.ceil(self._layer_count * self.width + self.cache_width + 2 * per_layer)
        key_copies = _STATIC_KEY_COPIES if self.execution.static else 1
        return math.ceil((self._layer_count + 1) * per_layer + key_copies * self.cache_width)

    def estimate_gathered_activations(self) -> int:
        """Return the values that a later pass keeps for each earlier token that it attends to."""
        return self.cache_width // (self._layer_count if self._recomputes else 1)

    def estimate_inference_bytes(self, token_counts: Tensor) -> Tensor:
        """Return the memory of passes over `token_counts` tokens, with their share of the growing cache."""
        return (
            token_counts * (2 * self.cache_width + self._layer_activation_count) * self.decoder.dtype.itemsize
        )

    def with_output_layer(self, weight: nn.Parameter) -> Any:
        """A stock transformers language model that shares these weights."""
        from transformers import AutoModelForCausalLM

        decoder = sharing_copy(self.decoder)
        decoder.set_attn_implementation("sdpa")
        with torch.device("meta"):
            language_model = AutoModelForCausalLM.from_config(decoder.config)
        setattr(language_model, language_model.base_model_prefix, decoder)
        language_model.get_output_embeddings().weight = weight
        return language_model


def _get_graph_shapes(inputs: Tensors) -> Shapes:
    """Round the sizes of a pass up by a fixed rule, so that its result does not depend on earlier passes."""
    token_count = next(count for count in _GRAPH_TOKEN_COUNTS if count >= len(inputs["slots"]))
    _, group_count, key_count = inputs["bucket_0/keys"].shape
    group_count = max(_MIN_GRAPH_GROUPS, 1 << (group_count - 1).bit_length())
    key_count = max(_MIN_GRAPH_KEYS, 1 << (key_count - 1).bit_length())
    return {name: (token_count, *tensor.shape[1:]) for name, tensor in inputs.items()} | {
        "bucket_0/queries": (group_count, inputs["bucket_0/queries"].shape[1]),
        "bucket_0/keys": (3, group_count, key_count),
    }
