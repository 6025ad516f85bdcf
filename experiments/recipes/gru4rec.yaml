# GRU4Rec with a full softmax. Give it dataset=NAME, or data.path.
method: gru4rec
