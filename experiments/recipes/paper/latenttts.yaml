# LatentTTS on the model of paper/latentr3. It has not been run at this scale.
extends: latentr3.yaml
method: latenttts
name: paper-latenttts
sampling: {paths: 16, kind: dropout, dropout: 0.2}
