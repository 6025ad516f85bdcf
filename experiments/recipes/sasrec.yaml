# SASRec with a full softmax. Give it data.path and data.items.
method: sasrec
