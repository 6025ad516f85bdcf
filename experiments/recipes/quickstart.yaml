# Every stage of VRec on generated demo data. Its scores say nothing about real data.
extends: vrec
name: quickstart
data:
  path: demo
sasrec.schedule.epochs: 10
