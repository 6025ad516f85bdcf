# Table 1 at the paper's scale, for 8 GPUs. Give it dataset=NAME, or data.path. `methods` is its twin for a CPU.
description: Overall comparison of methods under one protocol.
recipe: paper/vrec
seeds: [0, 1, 2]
variants:
  GRU4Rec: {recipe: gru4rec, train.workers: 1}
  Caser: {recipe: caser, train.workers: 1}
  SASRec: {recipe: sasrec, train.workers: 1}
  TIGER: {recipe: paper/tiger}
  LETTER: {recipe: paper/letter}
  SETRec: {recipe: paper/setrec}
  D3: {recipe: paper/d3}
  LatentTTS: {recipe: paper/latenttts}
  LatentR3: {recipe: paper/latentr3}
  VRec, one step: {model.reasoning_steps: 1}
  VRec: {}
