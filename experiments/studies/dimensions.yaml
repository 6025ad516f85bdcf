# Table 2.
# It runs at the paper's scale given dataset=NAME or data.path, or small with recipe=quickstart.
description: Accuracy as verifiers of more aspects are added.
recipe: paper/vrec
seeds: [0, 1, 2]
variants:
  Category: {verifier.aspects: [category]}
  Category + title: {verifier.aspects: [category, title]}
  Category + title + collaborative: {verifier.aspects: [category, title, collaborative]}
