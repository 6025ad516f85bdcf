"""The one training loop, on DeepSpeed. Only `crew` and `rendezvous` know Ray."""
