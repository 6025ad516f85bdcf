"""Building the indices of a `Reasoner`'s passes on the host, from the rows alone."""

from dataclasses import dataclass

import numpy as np

from vrec.model import ragged
from vrec.model.backbone import Backbone
from vrec.model.batch import Axis, Batch
from vrec.model.prefill import RowTree, add_prefill
from vrec.model.prompt import PromptBuilder
from vrec.model.settings import ModelSettings
from vrec.model.token_head import add_candidate_tokens
from vrec.model.token_tree import PassLayout, PassTokens, get_order
from vrec.model.trie import Trie
from vrec.tensors import PAD

_THOUGHT_GROUP_SIZE = 2  # one query would do, but an axis of length 1 needs a compiled graph of its own
_STATIC_GROUP_SIZE, _MAX_GROUP_SIZE = 16, 64
_TITLE_TOKENS, _CHOICES = Axis("title_tokens"), Axis("choices")


def get_title_layout(*, static: bool) -> PassLayout:
    group_size = _STATIC_GROUP_SIZE if static else _MAX_GROUP_SIZE
    return PassLayout("titles", group_size, _TITLE_TOKENS, Axis("title_groups"), Axis("title_keys"), static)


class ReasonerBatch(Batch):
    """Besides its tensors, it has the state from which a search continues."""

    rows: RowTree  # after the inputs that precede the title


@dataclass(frozen=True)
class Collator:
    """A batch has a `prompt` pass, a `thought_T` pass for each thought but the last, and a `titles` pass.

    The `titles` pass begins each row with its lead: the last thought and the placeholder or, without
    thoughts, the prompt's last token.
    """

    settings: ModelSettings
    prompts: PromptBuilder
    trie: Trie
    backbone: Backbone

    def collate(
        self,
        histories: np.ndarray,
        items: np.ndarray | None = None,
        *,
        copies: int = 1,
        truncate: bool = False,
        injects_thoughts: bool = False,
        checks_greedy: bool = False,
    ) -> ReasonerBatch:
        """Return the batch for `histories` [B, any], which have PAD on the left.

        Args:
            items: The items [B, K] whose titles are scored. None prepares a search instead.
            copies: Repeat each row this often. The copies share their prompt.
            truncate: Drop a row's oldest history tokens to fit `model.max_train_tokens`.
            injects_thoughts: The caller supplies all thoughts, so they need no passes of their own.
            checks_greedy: Score every allowed token, also where the loss needs only the title's own.
        """
        batch, row_axis, step_count = ReasonerBatch(), Axis("rows", copies), self.settings.reasoning_steps
        budgets = self._get_history_budgets(items) if truncate and items is not None else None
        prompts = self.prompts.build(histories, budgets).repeat(copies, axis=0)
        if not step_count:
            prompts[np.arange(len(prompts)), (prompts != PAD).sum(1) - 1] = PAD
        rows = add_prefill(batch, prompts, self.backbone, row_axis)

        lead_length = 1
        if step_count:
            pass_count = 0 if injects_thoughts else step_count - 1
            lead_length = step_count - pass_count + self.settings.placeholder
            for step in range(1, pass_count + 1):
                rows = self._add_thought_pass(batch, rows, step, row_axis)
        leaves = np.empty((len(prompts), 0), np.int64)
        if items is not None:
            leaves = self.trie.item_leaves[items].repeat(copies, axis=0)
            batch.add("title_lengths", self.trie.lengths[leaves], row_axis)
        self._add_title_pass(batch, rows, lead_length, leaves, checks_greedy)
        return batch

    @property
    def fixed_length(self) -> int:
        """The positions of a row that hold neither history nor title."""
        step_count = self.settings.reasoning_steps
        latent_count = step_count + self.settings.placeholder if step_count else 0
        return len(self.prompts.instruction) + len(self.prompts.cue) + latent_count

    def _get_history_budgets(self, items: np.ndarray) -> np.ndarray | None:
        limit = self.settings.max_train_tokens
        if limit is None:
            return None
        return (limit - self.fixed_length - self.trie.get_title_lengths(items).max(1)).clip(min=1)

    def _add_thought_pass(self, batch: Batch, rows: RowTree, step: int, row_axis: Axis) -> RowTree:
        static = self.backbone.execution.static
        layout = PassLayout(
            f"thought_{step}", _THOUGHT_GROUP_SIZE, row_axis, row_axis, Axis("thought_keys"), static
        )
        orders, ends = get_order(rows.ranks, 0, rows.lengths), get_order(rows.ranks + 1, 0, 0)
        tree = rows.tree.add_pass(batch, PassTokens(rows.lengths, orders, ends, segments=rows.ranks), layout)
        return RowTree(tree, rows.ranks, rows.lengths + 1)

    def _add_title_pass(
        self, batch: ReasonerBatch, rows: RowTree, lead_length: int, leaves: np.ndarray, checks_greedy: bool
    ) -> None:
        """Add the leads of all rows, then the tokens of their titles `leaves` [B, K]."""
        trie, (row_count, title_count) = self.trie, leaves.shape
        leaves = leaves.ravel()
        paths = trie.paths[leaves]
        choice_titles, chosen_nodes = (paths != PAD).nonzero()[0], paths[paths != PAD]
        branch_nodes = trie.parents[chosen_nodes]
        # Tokens after a title's last choice change no probability, so they are never encoded.
        encoded_lengths = trie.depths[branch_nodes[(paths != PAD).sum(1).cumsum() - 1]]
        titles, depths = ragged.get_segment_indices(encoded_lengths)
        title_rows, branches = np.divmod(titles, max(title_count, 1))

        lead_count = row_count * lead_length
        lead_rows, lead_offsets = np.divmod(np.arange(lead_count), lead_length)
        token_rows = np.concatenate([lead_rows, title_rows])
        positions = rows.lengths[token_rows] + np.concatenate([lead_offsets, lead_length + depths])
        self.backbone.require_positions(positions)
        ranks = rows.ranks[token_rows]
        orders = get_order(ranks, np.pad(branches, (lead_count, 0)), positions)
        ends = np.concatenate(
            [get_order(ranks[:lead_count] + 1, 0, 0), get_order(ranks[lead_count:], branches + 1, 0)]
        )
        layout = get_title_layout(static=self.backbone.execution.static)
        tree = rows.tree.add_pass(batch, PassTokens(positions, orders, ends, segments=ranks), layout)
        batch.rows = RowTree(tree, rows.ranks, rows.lengths + lead_length)

        tokens = trie.sequences[leaves[titles], depths].astype(np.int64)
        tokens = np.pad(tokens, (lead_count, 0), constant_values=self.prompts.cue[-1])
        batch.add("title_tokens", tokens, _TITLE_TOKENS)
        # An input is latent vector i − 1, or its token's embedding where i is 0.
        batch.add("latent_indices", np.pad(1 + np.arange(lead_count), (0, len(titles))), _TITLE_TOKENS)

        last_leads = lead_length * np.arange(1, row_count + 1) - 1
        if not title_count:
            batch.add("choice_states", last_leads, _CHOICES)
            return
        choice_depths = trie.depths[branch_nodes]
        previous_tokens = lead_count + ragged.get_starts(encoded_lengths)[choice_titles] + choice_depths - 1
        states = np.where(choice_depths == 0, last_leads[choice_titles // title_count], previous_tokens)
        batch.add("choice_states", states, _CHOICES)
        batch.add("choice_titles", choice_titles + 1, _CHOICES)  # title 0 collects the padding
        self._add_candidates(batch, branch_nodes, chosen_nodes, checks_greedy)

    def _add_candidates(
        self, batch: Batch, branch_nodes: np.ndarray, chosen_nodes: np.ndarray, checks_greedy: bool
    ) -> None:
        trie = self.trie
        choices = chosen_indices = np.arange(len(chosen_nodes))
        candidates = chosen_nodes
        if checks_greedy or self.settings.softmax == "catalogue":
            choices, candidates = trie.get_children(branch_nodes)
            first_candidates = ragged.get_starts(trie.child_counts[branch_nodes])
            chosen_indices = first_candidates + chosen_nodes - trie.first_children[branch_nodes]
        add_candidate_tokens(batch, choices, trie.tokens[candidates])
        batch.add("chosen_candidates", chosen_indices, _CHOICES)
