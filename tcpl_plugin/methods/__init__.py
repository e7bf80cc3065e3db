"""One training step, composed from a head, an alignment and self-training."""
