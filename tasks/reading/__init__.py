"""Turns a task's cache or source into a stream of examples whose order is a
function of a position.
"""
