# The paper's settings on Musical Instruments, from its raw files. It has not been run at this scale.
extends: vrec.yaml
name: paper-instruments
dataset: instruments
