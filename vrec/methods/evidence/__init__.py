"""A learned ranker over what the training rows say about items. It is not in the paper."""

from vrec.methods.evidence.method import Evidence

METHOD = Evidence
