"""From examples to batches: packing, token budgets and model features."""
