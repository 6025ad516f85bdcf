# The paper's settings on CDs and Vinyl, from its raw files. It has not been run at this scale.
extends: vrec.yaml
name: paper-cds
dataset: cds
