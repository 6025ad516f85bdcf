# The paper's search for its three classical baselines. Give it dataset=NAME, or data.path.
description: Learning rate and weight decay of GRU4Rec, Caser and SASRec.
recipe: sasrec
variants:
  GRU4Rec: {recipe: gru4rec}
  Caser: {recipe: caser}
  SASRec: {recipe: sasrec}
grid:
  schedule.learning_rate: [1e-3, 1e-4, 1e-5]
  schedule.weight_decay: [1e-3, 1e-4, 1e-5, 1e-6]
test: best
