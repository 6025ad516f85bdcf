# The joint search. It runs on the demo data as it stands, with verifiers sized for that small backbone.
# At the paper's scale, add recipe=paper/vrec, data.path, data.items and
# search.verifier.width.choices=[256,512,1024,1536,2048,4096].
description: A joint search over reasoning depth, loss weights, verifier size and learning rate.
recipe: quickstart
set:
  joint.select: ndcg  # pruning needs a ranking after every epoch
trials: 24
metric: valid/ndcg_at_10
search:
  model.reasoning_steps: [1, 2, 4, 6, 8, 10]
  loss.beta: {low: 0.3, high: 1}
  loss.gamma: {low: 0.1, high: 1}
  verifier.depth: [0, 2, 3, 4, 5]
  verifier.width:
    choices: [32, 64, 128, 256]
    when: {verifier.depth: [2, 3, 4, 5]}
  joint.learning_rate: {low: 3e-5, high: 3e-4, log: true}
