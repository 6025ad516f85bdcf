# LatentTTS on the model of the latentr3 recipe. Give it dataset=NAME, or data.path.
extends: latentr3
method: latenttts
