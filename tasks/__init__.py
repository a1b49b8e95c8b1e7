"""Define tasks and mixtures in Python or gin, and read them from a cache in seqio's format."""

import sysconfig

import gin

from tasks import input_types, preprocessors, rates
from tasks.batching.bucketize import max_token_bucketize
from tasks.batching.causal_lm import CausalLM
from tasks.batching.groups import Origin
from tasks.config import names
from tasks.config.load import load
from tasks.defining.mixture import Mixture, Phases
from tasks.defining.per_file import TaskPerFile
from tasks.defining.registry import register
from tasks.defining.task import Task
from tasks.errors import TaskcacheError
from tasks.loading.loader import Loader
from tasks.reporting.report import report
from tasks.sources.chat import Chat
from tasks.sources.json_lines import JsonLines
from tasks.sources.parquet import Parquet
from tasks.sources.provider import Provider, provider
from tasks.sources.table import Table
from tasks.sources.text import Text
from tasks.sources.tfds import Tfds
from tasks.vocabularies import vocabulary

__all__ = [
    "CausalLM",
    "Chat",
    "JsonLines",
    "Loader",
    "Mixture",
    "Origin",
    "Parquet",
    "Phases",
    "Provider",
    "Table",
    "Task",
    "TaskPerFile",
    "TaskcacheError",
    "Text",
    "Tfds",
    "input_types",
    "load",
    "max_token_bucketize",
    "preprocessors",
    "provider",
    "rates",
    "register",
    "report",
    "vocabulary",
]

names.make_configurable("tasks", [Task, TaskPerFile, Mixture, Phases, CausalLM, vocabulary])
names.make_configurable("tasks", [Text, Table, JsonLines, Parquet, Chat, Tfds, Provider])
for _module in (rates, preprocessors):
    names.make_configurable(_module.__name__, (getattr(_module, name) for name in _module.__all__))
gin.constant("tasks.PYTHON_LIBRARY", sysconfig.get_path("stdlib"))
