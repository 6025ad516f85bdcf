# An extension: VRec reranks the best items of `evidence`. Give it dataset=NAME, or data.path.
method: fusion
model:
  backbone: scratch
