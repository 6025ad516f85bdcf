# The paper's settings on Goodreads, from its raw files. It has not been run at this scale.
extends: vrec.yaml
name: paper-goodreads
dataset: goodreads
