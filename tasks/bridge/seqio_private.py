"""Every use of seqio's private names. pyproject.toml holds the versions that these are true of."""

import contextlib
import copy
import functools
import inspect
import threading
import traceback
import types
from collections.abc import Callable, Iterator
from typing import Any

import seqio
import tensorflow as tf

from tasks.bridge import tf_private
from tasks.errors import TaskcacheError

_MAP = seqio.map_over_dataset(lambda example: example).__code__
_SEEDED_MAP = seqio.map_over_dataset(lambda example, seed: example, num_seeds=1).__code__
_PRECACHE_METHODS = ("preprocess_precache", "_preprocess_dataset")
_READING_METHODS = (
    *_PRECACHE_METHODS,
    "preprocess_postcache",
    "_get_cached_source",
    "_trim_output_features",
)
_PACKER_LOCK = threading.RLock()

DEFAULT_SAMPLE_FN = inspect.signature(seqio.Mixture.__init__).parameters["sample_fn"].default


def is_map(function: Callable[..., Any]) -> bool:
    """Whether `seqio.map_over_dataset` made this, with or without seeds."""
    return getattr(function, "__code__", None) is _MAP or is_seeded_map(function)


def is_seeded_map(function: Callable[..., Any]) -> bool:
    """Whether `seqio.map_over_dataset(num_seeds=...)` made this."""
    return getattr(function, "__code__", None) is _SEEDED_MAP


def with_parallel_calls(function: Callable[..., Any], calls: int) -> Callable[..., Any]:
    """A `seqio.map_over_dataset` step with `calls` in flight, if it left that to tf.data."""
    settings = inspect.getclosurevars(function).nonlocals if is_map(function) else {}
    if settings.get("num_parallel_calls") != tf.data.AUTOTUNE:
        return function
    return seqio.map_over_dataset(
        settings["fn"], num_seeds=settings.get("num_seeds"), num_parallel_calls=calls
    )


def overrides_precache(task: seqio.Task) -> bool:
    """Whether a subclass changes how the steps before the cache are applied."""
    return any(
        getattr(type(task), name) is not getattr(seqio.Task, name) for name in _PRECACHE_METHODS
    )


def overrides_reading(task: seqio.Task) -> bool:
    """Whether a subclass changes any of the parts that `seqio.Task.get_dataset` is made of."""
    return any(
        getattr(type(task), name) is not getattr(seqio.Task, name) for name in _READING_METHODS
    )


def validate(task: seqio.Task, element_spec: Any) -> None:
    """Raises unless examples have the task's output features, with their types and ranks."""
    try:
        task._validate_preprocessing(types.SimpleNamespace(element_spec=element_spec))
    except ValueError as error:
        raise TaskcacheError(str(error), task=task.name) from None


def task_arguments(task: seqio.Task) -> dict[str, Any]:
    """What a plain `seqio.Task` was constructed with."""
    return {
        "name": task.name,
        "source": task.source,
        "output_features": task.output_features,
        "preprocessors": task._preprocessor_constructor_args,
        "postprocess_fn": task.postprocessor,
        "metric_fns": task._metric_fn_constructor_args,
        "metric_objs": task._metric_objs_constructor_args,
        "shuffle_buffer_size": task.shuffle_buffer_size,
        "source_info": task.source_info,
    }


def mixture_members(mixture: seqio.Mixture) -> list[tuple[seqio.Task | seqio.Mixture, Any]]:
    """A plain `seqio.Mixture`'s direct members, each with its rate."""
    return [(mixture._task_map[name], rate) for name, rate in mixture.rate_per_task_name.items()]


def mixture_arguments(mixture: seqio.Mixture) -> dict[str, Any]:
    """What would construct this plain `seqio.Mixture` again."""
    return {
        "name": mixture.name,
        "tasks": mixture_members(mixture),
        "sample_fn": mixture._sample_fn,
        "source_info": mixture.source_info,
    }


def reconstructed(provider: seqio.DatasetProviderBase, **arguments: Any) -> Any:
    """A copy of a plain task or mixture with new arguments. It keeps a subclass's attributes."""
    new = copy.copy(provider)
    for name in list(vars(new)):
        if isinstance(getattr(type(new), name, None), functools.cached_property):
            del vars(new)[name]
    (seqio.Task if isinstance(new, seqio.Task) else seqio.Mixture).__init__(new, **arguments)
    return new


def takes_seed(source: seqio.DataSource) -> bool:
    """False for a `FunctionDataSource` that would raise if given a seed."""
    function = getattr(source, "_dataset_fn", None)
    return function is None or "seed" in inspect.signature(function).parameters


def file_patterns(source: seqio.DataSource, split: str) -> list[str] | None:
    """A `FileDataSource`'s globs. Its `list_shards` remembers its first answer for good."""
    if not isinstance(source, seqio.FileDataSource):
        return None
    patterns = source._split_to_filepattern[split]
    return [patterns] if isinstance(patterns, str) else [str(pattern) for pattern in patterns]


def in_file_order(source: seqio.DataSource) -> seqio.DataSource:
    """The source, reading one file after another where it would interleave them."""
    if not isinstance(source, seqio.FileDataSource):
        return source
    source = copy.copy(source)
    source._cycle_length = 1
    return source


def source_settings(source: seqio.DataSource, attributes: dict[str, Any]) -> dict[str, Any]:
    """Those of a source's attributes that decide its examples, apart from where its files are."""
    ignored = [
        "_split_to_filepattern",
        "_splits",
        "_num_input_examples",
        "_caching_permitted",
        "_performs_internal_shuffling",
        "_cycle_length",
        "_block_length",
        "_file_shuffle_buffer_size",
        "_tfds_dataset",
    ]
    settings = {name: value for name, value in attributes.items() if name not in ignored}
    if isinstance(source, seqio.TfdsDataSource):
        loader = source.tfds_dataset
        settings["tfds"] = [
            loader.name,
            loader._split_map,
            loader._decoders,
            loader._builder_kwargs,
        ]
    return settings


def uses_fast_tokenizer(vocabulary: seqio.SentencePieceVocabulary) -> bool:
    """Whether the vocabulary tokenizes with tensorflow-text's other implementation."""
    return vocabulary._use_fast_tokenizer


def decodes_like(vocabulary: seqio.Vocabulary, kind: type[seqio.Vocabulary]) -> bool:
    """Whether the vocabulary is of this kind, and does not change how that kind decodes."""
    own = type(vocabulary)
    return own.decode is seqio.Vocabulary.decode and own._decode is kind._decode


def forget_globs() -> None:
    """Makes seqio's sources list their files again."""
    seqio.utils._list_files_for_glob.cache_clear()


def tfds_data_dir() -> str | None:
    """What `seqio.set_tfds_data_dir_override` has set."""
    return seqio.utils._TFDS_DATA_DIR_OVERRIDE


def own_sample_fn(mixture: seqio.Mixture) -> seqio.SampleFn | None:
    """A plain mixture's `sample_fn`, unless it is seqio's default."""
    return None if mixture._sample_fn is DEFAULT_SAMPLE_FN else mixture._sample_fn


def converter_settings(converter: seqio.FeatureConverter) -> dict[str, Any]:
    """A feature converter's arguments, by their public names."""
    return {name.lstrip("_"): value for name, value in vars(converter).items()}


def converter_of_caller() -> seqio.FeatureConverter | None:
    """If `seqio.get_dataset` is running on this thread, the converter that it will apply."""
    for frame, _ in traceback.walk_stack(None):
        if frame.f_code is inspect.unwrap(seqio.get_dataset).__code__:
            return frame.f_locals["feature_converter"]
    return None


def converts_like(converter: seqio.FeatureConverter, kinds: tuple[type, ...]) -> bool:
    """Whether the converter takes its examples as one of these classes does."""

    def methods(kind: Any) -> tuple[Any, Any]:
        return kind.__call__, kind._convert_features

    return methods(type(converter)) in map(methods, kinds)


def masks_by_ids(converter: seqio.FeatureConverter) -> bool:
    """Whether the converter's loss weights are seqio's, which come from `ids != 0`."""
    names = ("__call__", "_convert_features", "_convert_example")
    kinds = (
        seqio.LMFeatureConverter,
        seqio.PrefixLMFeatureConverter,
        seqio.EncDecFeatureConverter,
        seqio.DecoderFeatureConverter,
    )
    return any(
        all(getattr(type(converter), name, None) is getattr(kind, name, None) for name in names)
        for kind in kinds
    )


def set_bos_id(converter: seqio.FeatureConverter, bos_id: int) -> None:
    """Changes the converter in place."""
    converter._bos_id = bos_id


@contextlib.contextmanager
def before_packing(step: Callable[[tf.data.Dataset], tf.data.Dataset]) -> Iterator[None]:
    """Within this, what this thread gives to seqio's packer goes through `step` first.

    The inner function is replaced, since a user may have imported the outer one by name.
    """
    thread = threading.get_ident()

    def pack(batches: tf.data.Dataset, lengths: dict[str, int]) -> tf.data.Dataset:
        if threading.get_ident() == thread:
            examples = step(tf_private.input_of(batches))
            batches = examples.padded_batch(max(lengths.values()), {name: [-1] for name in lengths})
        return original(batches, lengths)

    with _PACKER_LOCK:
        original = seqio.utils._pack_with_tf_ops
        seqio.utils._pack_with_tf_ops = pack
        try:
            yield
        finally:
            seqio.utils._pack_with_tf_ops = original


class MixtureAttributes:
    """The private attributes of `seqio.Mixture` that seqio's helpers read, for one without them."""

    sample_fn: seqio.SampleFn | None
    members: Callable[[], list[tuple[Any, Any]]]
    rates_in_examples: Callable[[], dict[str, Any]]

    @property
    def _task_to_rate(self) -> dict[str, Any]:
        return self.rates_in_examples()

    @property
    def _tasks(self) -> list[seqio.Task]:
        return [member for member, _ in self.members() if isinstance(member, seqio.Task)]

    @property
    def _sub_mixtures(self) -> list[seqio.Mixture]:
        return [member for member, _ in self.members() if isinstance(member, seqio.Mixture)]

    @property
    def _sample_fn(self) -> seqio.SampleFn:
        return self.sample_fn or DEFAULT_SAMPLE_FN
