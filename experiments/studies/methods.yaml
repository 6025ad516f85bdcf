# Every method with its recipe for a CPU. Give it dataset=NAME, or data.path.
description: Every method under one protocol, with small backbones trained from scratch.
recipe: vrec
variants:
  Popularity: {recipe: popularity}
  Transitions: {recipe: transitions}
  GRU4Rec: {recipe: gru4rec}
  Caser: {recipe: caser}
  SASRec: {recipe: sasrec}
  TIGER: {recipe: tiger}
  LETTER: {recipe: letter}
  SETRec: {recipe: setrec}
  D3: {recipe: d3}
  LatentTTS: {recipe: latenttts}
  LatentR3: {recipe: latentr3}
  VRec: {}
  Evidence: {recipe: evidence}
  Fusion: {recipe: fusion}
