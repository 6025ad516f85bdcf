"""The output layer, evaluated only for the tokens that can continue a title."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vrec.model.batch import Axis, Batch
from vrec.model.segments import segment_log_softmax
from vrec.tensors import Tensors

_CPU_CHUNK_LOGITS, _GPU_CHUNK_LOGITS = 2**19, 2**27


def add_candidate_tokens(batch: Batch, state_indices: np.ndarray, tokens: np.ndarray) -> None:
    """Add the input of `TokenHead` to `batch`: state `state_indices[i]` may generate `tokens[i]`."""
    is_used = np.zeros(tokens.max() + 1, bool)
    is_used[tokens] = True
    distinct_tokens, columns = np.flatnonzero(is_used), np.empty(len(is_used), np.int64)
    columns[distinct_tokens] = np.arange(len(distinct_tokens))
    batch.add("candidates/distinct_tokens", distinct_tokens, Axis("distinct_tokens"))
    batch.add("candidates/columns", columns[tokens], Axis("candidates"))
    batch.add("candidates/segments", state_indices + 1, Axis("candidates"))  # segment 0 collects the padding


class TokenHead(nn.Module):
    def __init__(self, weight: nn.Parameter, *, whole_vocabulary: bool) -> None:
        super().__init__()
        self.weight = weight  # [vocabulary, d], often tied to the input embeddings
        self.whole_vocabulary = whole_vocabulary

    def forward(self, states: Tensor, tensors: Tensors) -> Tensor:
        """Return the log-probability of each candidate that `add_candidate_tokens` put in `tensors`."""
        distinct_tokens, segments = tensors["candidates/distinct_tokens"], tensors["candidates/segments"]
        state_indices = (segments - 1).clamp(min=0)
        matrix = F.linear(states, F.embedding(distinct_tokens, self.weight))
        # matrix[state_indices, columns], in a form whose backward pass is repeatable on several threads
        flat_indices = state_indices * len(distinct_tokens) + tensors["candidates/columns"]
        logits = matrix.flatten().index_select(0, flat_indices).float()
        if self.whole_vocabulary:
            return logits - self._compute_log_normalisers(states).index_select(0, state_indices)
        return segment_log_softmax(logits, segments, len(states) + 1)

    def _compute_log_normalisers(self, states: Tensor) -> Tensor:
        """Go through the vocabulary in chunks, so that the logits stay in a CPU's cache."""
        chunk_logits = _CPU_CHUNK_LOGITS if states.is_cpu else _GPU_CHUNK_LOGITS
        chunks = self.weight.split(max(256, chunk_logits // len(states) // 256 * 256))
        return torch.stack([_logsumexp(F.linear(states, chunk).float()) for chunk in chunks]).logsumexp(0)


def _logsumexp(logits: Tensor) -> Tensor:
    """Log-softmax is one fused kernel, and twice as fast as `logsumexp`, which is five."""
    return logits[:, 0] - logits.log_softmax(1)[:, 0]
