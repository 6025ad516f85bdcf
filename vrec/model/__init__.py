"""The VRec model: latent reasoning on a decoder, verifiers, losses and constrained search.

The host builds every index with NumPy (`collator`, `token_tree`, `trie`, `beam_search`). The device runs
passes whose shapes follow from those indices, and never reads a value back.

Shapes are written with B rows, K titles for each row, N packed tokens, G attention groups of Q queries and
S keys, d hidden width, m reasoning steps and n verifiers.
"""
