"""Engines run a stage's jobs. They decide nothing about what is written."""
