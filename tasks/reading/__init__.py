"""Turns a task's cache or source into a stream of examples that can be resumed."""
