"""An extension of VRec: its model reranks the best items of `evidence`, and learns what that misses."""

from vrec.methods.fusion.method import Fusion

METHOD = Fusion
