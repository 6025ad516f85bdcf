# Figures 5 and 10. For data without categories, leave that variant out with variants=[...].
# It runs at the paper's scale given dataset=NAME or data.path, or small with recipe=quickstart.
description: VRec with one part removed at a time.
recipe: paper/vrec
seeds: [0, 1, 2]
variants:
  VRec: {}
  No verifier: {verifier.aspects: []}
  Category verifier: {verifier.aspects: [category]}
  Title verifier: {verifier.aspects: [title]}
  Collaborative verifier: {verifier.aspects: [collaborative]}
  No router: {verifier.router: false}
  No monotonicity: {loss.gamma: 0}
  No pre-training: {pretrain.epochs: 0}
