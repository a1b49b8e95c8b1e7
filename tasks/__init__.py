"""Define tasks and mixtures in Python or gin, and read them from a cache in seqio's format."""

import sysconfig

import gin

from tasks import preprocessors, rates
from tasks.config import names
from tasks.errors import TaskcacheError
from tasks.loading import load
from tasks.mixture import Mixture, Phases
from tasks.per_file import TaskPerFile
from tasks.registry import register
from tasks.sources.text import Text
from tasks.task import Task
from tasks.vocabularies import vocabulary

__all__ = [
    "Mixture",
    "Phases",
    "Task",
    "TaskPerFile",
    "TaskcacheError",
    "Text",
    "load",
    "preprocessors",
    "rates",
    "register",
    "vocabulary",
]

names.make_configurable("tasks", [Task, TaskPerFile, Mixture, Phases, vocabulary, Text])
for _module in (rates, preprocessors):
    names.make_configurable(_module.__name__, (getattr(_module, name) for name in _module.__all__))
gin.constant("tasks.PYTHON_LIBRARY", sysconfig.get_path("stdlib"))
