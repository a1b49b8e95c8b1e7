"""Stops at a choice that the user must make before a task is cached."""

from cache_tool.building.failures import locating_errors
from tasks.bridge.descriptions import TaskDescription
from tasks.defining import default_features
from tasks.preprocessors import steps
from tasks.reading.holdout_key import check_holdout_key
from tasks.reading.pipeline import check_special_tokens
from tasks.reading.request import Request


def check_all_made(task: TaskDescription, is_last_run: bool = False) -> None:
    """Raises with the argument to give. It may read each split's first examples."""
    default_features.check_strings_were_chosen(task)
    check_holdout_key(task)
    if any(map(steps.is_tokenizer, task.steps_before_cache)):
        for split in map(str, task.splits):
            with locating_errors(task.name, split):
                check_special_tokens(task, Request(split=split), is_last_run)
