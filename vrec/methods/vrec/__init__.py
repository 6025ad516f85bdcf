"""VRec (Lin et al., *Verifiable Reasoning for LLM-based Generative Recommendation*)."""

from vrec.methods.vrec.method import VRec

METHOD = VRec
