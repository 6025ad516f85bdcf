# Sized for a CPU. Give it dataset=NAME, or data.path.
description: Whether reasoning and verification help, with equally many updates for all.
recipe: vrec
set:
  model.reasoning_steps: 4
variants:
  m=0: {model.reasoning_steps: 0}
  m=1: {model.reasoning_steps: 1, verifier.aspects: []}
  m=1, verified: {model.reasoning_steps: 1}
  m=4: {verifier.aspects: []}
  m=4, verified: {}
  m=4, released adjustment: {verifier.adjustment: released}
  m=4, matched norms: {verifier.match_norms: true}
