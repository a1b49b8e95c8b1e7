"""Preprocessors to list beside seqio's own. Each runs on whole chunks."""

from tasks.preprocessors.cleaning import decontaminate, deduplicate
from tasks.preprocessors.objectives import concatenate, prefix_lm, span_corruption
from tasks.preprocessors.python_steps import python_filter, python_map
from tasks.preprocessors.steps import per_example
from tasks.preprocessors.tokens import append_eos_and_fit, split_long, tokenize_text

__all__ = [
    "append_eos_and_fit",
    "concatenate",
    "decontaminate",
    "deduplicate",
    "per_example",
    "prefix_lm",
    "python_filter",
    "python_map",
    "span_corruption",
    "split_long",
    "tokenize_text",
]
