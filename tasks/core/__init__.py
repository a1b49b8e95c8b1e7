"""Chunks, randomness and the other basics."""
