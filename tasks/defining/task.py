"""A `seqio.Task` with defaults, which reads in chunks and refuses a stale cache."""

import copy
import dataclasses
import functools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import seqio
import tensorflow as tf

from tasks import vocabularies
from tasks.batching import converters
from tasks.bridge import seqio_private
from tasks.bridge.descriptions import TaskDescription, describe, describe_seqio_task
from tasks.cache import stats
from tasks.cache.folder import Cache
from tasks.core.definition import Definition
from tasks.core.stable_names import stable_name
from tasks.defining import default_features, default_steps
from tasks.errors import NeedsBuildError, TaskcacheError
from tasks.preprocessors import cleaning, steps
from tasks.preprocessors.steps import Preprocessor, function_and_keywords
from tasks.reading import finding
from tasks.reading.pipeline import Pipeline
from tasks.reading.request import Request
from tasks.sources.chat import Chat
from tasks.vocabularies.hugging_face import HuggingFace


@stable_name("Task")
class Task(Definition, seqio.Task):
    """Examples from a source, and the steps that make token sequences of them.

    The arguments are seqio's, with these differences:

    Args:
        output_features: seqio's mapping, or a list of names to tokenize with `vocabulary`. By
            default, `inputs` and `targets`, as far as the examples have them.
        preprocessors: the whole list, as in seqio. By default the task tokenizes, caches and
            appends EOS; it then splits long examples if `targets` is its only sequence, and else
            trims.
        vocabulary: a `seqio.Vocabulary`, or a name that `tasks.vocabulary` takes.
        prepare: steps to run before the default ones.
        keep_text: whether examples and the cache keep the text beside its ids, as `_pretokenized`.
        version: stands for your code in the source and the steps, and the values that it holds. The
            cache is then stale when this changes, and not when they do.
    """

    family: Any = None  # The `TaskPerFile` that made this task.

    def __init__(
        self,
        name: str,
        source: seqio.DataSource,
        output_features: Mapping[str, seqio.Feature] | Sequence[str] | None = None,
        preprocessors: Sequence[Preprocessor] | None = None,
        postprocess_fn: Callable[..., Any] | None = None,
        metric_fns: Sequence[Callable[..., Any]] | None = None,
        metric_objs: Sequence[Any] | None = None,
        shuffle_buffer_size: int | None = seqio.SHUFFLE_BUFFER_SIZE,
        source_info: seqio.SourceInfo | None = None,
        *,
        vocabulary: seqio.Vocabulary | str | os.PathLike[str] | None = None,
        prepare: Sequence[Preprocessor] | None = None,
        keep_text: bool = True,
        version: str | None = None,
    ) -> None:
        _check_arguments(name, source, output_features, vocabulary)
        _check_steps(name, preprocessors, prepare, keep_text)
        if not isinstance(version, str | None):
            raise TaskcacheError(f"version must be a string, but is {version!r}.", task=name)
        self.version = version
        if isinstance(vocabulary, str | os.PathLike):
            vocabulary = vocabularies.vocabulary(vocabulary)
        self.vocabulary = vocabulary
        self._given_features = output_features
        if isinstance(source, Chat):
            _check_chat(name, vocabulary, output_features, preprocessors)
        own_steps = (
            default_steps.of(source, vocabulary, prepare or (), keep_text)
            if preprocessors is None
            else copy.copy(preprocessors)
        )
        try:
            seqio.Task.__init__(
                self,
                name,
                source,
                {},
                own_steps,
                postprocess_fn,
                metric_fns,
                metric_objs,
                shuffle_buffer_size,
                source_info,
            )
        except ValueError as error:
            raise TaskcacheError(str(error)) from None

    @functools.cached_property
    def output_features(self) -> Mapping[str, seqio.Feature]:
        """Worked out on first use, because that may have to look at the source."""
        features = self._given_features
        if not isinstance(features, Mapping):
            try:
                features = default_features.infer(describe(self), self.vocabulary, features)
            except Exception as error:
                if isinstance(error, TaskcacheError):
                    error.task = error.task or self.name
                else:
                    error.add_note(
                        f"This happened in task '{self.name}', as its features were worked out."
                    )
                raise
        return dict(sorted(features.items()))

    @property
    def cache_dir(self) -> str | None:
        """The folder of the task's cache, or None. Raises if the cache is stale."""
        try:
            cache = finding.require(describe(self))
        except finding.NotCachedError:
            return None
        # Another build's shards must not be found there.
        return cache.task_folder if finding.is_in_view(cache) else cache.folder

    def assert_cached(self) -> None:
        """Raises, with the command that mends it, unless the task's cache is up to date."""
        finding.require(describe(self))

    def get_cached_stats(self, split: str = "train") -> Mapping[str, int]:
        """The counts in the cache's stats file."""
        task = describe(self)
        return _Stats(task, finding.require(task), split)

    def get_dataset(
        self,
        sequence_length: Mapping[str, int] | None = None,
        split: str = "train",
        use_cached: bool = False,
        shuffle: bool = True,
        shuffle_buffer_size: int | None = None,
        seed: int | None = None,
        shard_info: seqio.ShardInfo | None = None,
        num_epochs: int | None = 1,
        trim_output_features: bool = True,
        try_in_mem_cache: bool = True,
    ) -> tf.data.Dataset:
        """As `seqio.Task.get_dataset`."""
        arguments = (
            sequence_length,
            split,
            use_cached,
            shuffle,
            shuffle_buffer_size,
            seed,
            shard_info,
            num_epochs,
        )
        if seqio_private.overrides_reading(self):
            if use_cached:
                finding.require_view(describe(self))
            return super().get_dataset(*arguments, trim_output_features, try_in_mem_cache)
        request = Request(
            sequence_length,
            str(split),
            use_cached,
            shuffle,
            shard_info,
            num_epochs,
            trim_output_features,
            shuffle_buffer_size,
            try_in_mem_cache,
        )

        def read(request: Request) -> tf.data.Dataset:
            pipeline = Pipeline(describe(self), request, from_task=True)
            dataset = pipeline.dataset(None if seed is None else int(seed))
            return dataset if pipeline.route.schema else dataset.prefetch(tf.data.AUTOTUNE)

        return converters.for_any_converter(self.name, self.output_features, request, read)


@describe.register
def _describe(task: Task, within: tuple[str, ...] = ()) -> TaskDescription:
    return dataclasses.replace(
        describe_seqio_task(task),
        has_own_get_dataset=type(task).get_dataset is not Task.get_dataset,
        family=task.family.name if task.family else None,
        check_family=task.family.check_members if task.family else None,
        knows_its_module=True,
        defined_in=task.defined_in,
        has_default_features=task._given_features is None,
        version=task.version,
    )


class _Stats(dict[str, int]):
    """Stats that say how to add character counts when asked for one that they lack."""

    def __init__(self, task: TaskDescription, cache: Cache, split: str) -> None:
        super().__init__(cache.stats(split))
        self._name = task.name
        self._command = finding.command([task], cache, "--enable_char_counts")

    def __missing__(self, key: str) -> int:
        if key.endswith(stats.CHARS) and not stats.has_characters(self):
            raise _NoCharactersError(
                f"'{self._name}' was cached without character counts.",
                remedy=f"Add them:  {self._command}",
            )
        raise _MissingStatError(
            f"The stats of '{self._name}' have no '{key}', only {sorted(self)}."
        )


class _MissingStatError(TaskcacheError, KeyError):
    pass


class _NoCharactersError(_MissingStatError, NeedsBuildError):
    pass


def _check_chat(name: str, vocabulary: Any, features: Any, preprocessors: Any) -> None:
    if not isinstance(vocabulary, HuggingFace):
        raise TaskcacheError(
            "A Chat needs a Hugging Face tokenizer as its vocabulary=, whose special tokens end"
            " the turns.",
            task=name,
        )
    if features is not None or preprocessors is not None:
        raise TaskcacheError(
            "A Chat has its own output_features and preprocessors. List your steps in prepare=.",
            task=name,
        )


def _check_arguments(name: Any, source: Any, features: Any, vocabulary: Any) -> None:
    def refuse(problem: str) -> TaskcacheError:
        return TaskcacheError(problem, task=str(name))

    if not isinstance(name, str):
        raise refuse("the first argument is the task's name.")
    if isinstance(function_and_keywords(source)[0], type) or not hasattr(source, "list_shards"):
        raise refuse(
            "source must be a data source, such as Text('*.txt') or @Text() in gin, but is"
            f" {source!r}."
        )
    if not isinstance(vocabulary, str | os.PathLike | seqio.Vocabulary | None):
        raise refuse(
            "vocabulary must be a name or a seqio.Vocabulary (@vocabulary() in gin), but is"
            f" {vocabulary!r}."
        )
    if isinstance(features, Mapping):
        for feature, value in features.items():
            if not isinstance(getattr(value, "vocabulary", None), seqio.Vocabulary):
                raise refuse(
                    f"the output feature '{feature}' must be a seqio.Feature with a"
                    " seqio.Vocabulary."
                )
    elif features is not None and not _is_list_of_names(features):
        raise refuse(
            "output_features must be a dict of seqio.Feature or a list of names, but is"
            f" {features!r}."
        )


def _check_steps(name: str, preprocessors: Any, prepare: Any, keep_text: bool) -> None:
    def refuse(problem: str) -> TaskcacheError:
        return TaskcacheError(problem, task=name)

    for argument, given in (("preprocessors", preprocessors), ("prepare", prepare)):
        if not isinstance(given, list | tuple | None):
            raise refuse(f"{argument} must be a list, but is {given!r}.")
    if preprocessors is not None and (prepare or not keep_text):
        raise refuse(
            "preprocessors= is the whole list of steps, so it takes the place of prepare= and"
            " keep_text=. Give one or the other."
        )
    listed = [*(preprocessors or ()), *(prepare or ())]
    for step in listed:
        if not callable(step) or isinstance(function_and_keywords(step)[0], type):
            raise refuse(
                f"{step!r} is not a preprocessor. A class, such as CacheDatasetPlaceholder,"
                " needs ()."
            )
        if steps.is_maker(step):
            raise refuse(f"{steps.name_of(step)} makes a step when it is called, and so needs ().")
    if sum(map(cleaning.deduplicates, listed)) > 1:
        raise refuse("It can deduplicate only once.")


def _is_list_of_names(value: Any) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(name, str) for name in value)
