"""A dataset of TensorFlow Datasets."""

import functools
import os
from collections.abc import Mapping, Sequence
from typing import Any

import seqio
import tensorflow as tf
import tensorflow_datasets as tfds

from tasks.bridge import seqio_private, tf_data
from tasks.core.definition import Definition
from tasks.core.stable_names import stable_name
from tasks.errors import TaskcacheError, TransientError, suggestion
from tasks.sources.columns import Columns, ColumnsArgument
from tasks.sources.files import Path

_UNIT_BYTES = 64 << 20


@stable_name("Tfds")
class Tfds(Definition, seqio.DataSource):
    """Reads a dataset from disk, and uses the network only to fetch one that is not there.

    Args:
        name: as "squad/v1.1", or with its version, as "squad/v1.1:3.0.0".
        version: by default the newest on disk.
        splits: names, or `{split: TFDS split or slice}` such as `{"train": "train[:90%]"}`. By
            default, all.
        columns: `{feature: column or format string}`, with dotted names for nested ones. By default
            examples are as TFDS gives them.
        data_dir: TFDS's folder. `--tfds_data_dir` overrides it.
    """

    def __init__(
        self,
        name: str,
        version: str | None = None,
        splits: Mapping[str, str] | Sequence[str] | str | None = None,
        columns: ColumnsArgument = None,
        data_dir: Path | None = None,
    ) -> None:
        if version and ":" in name:
            raise TaskcacheError(
                f"Tfds('{name}') has a version in its name, and version='{version}' too."
            )
        self.name = f"{name}:{version}" if version else name
        self.data_dir = os.fspath(data_dir) if data_dir else None
        splits = [splits] if isinstance(splits, str) else splits or {}
        if isinstance(splits, Mapping):
            self._slices = dict(splits)
        else:
            self._slices = {part.split("[")[0]: part for part in splits}
        if len(self._slices) != len(splits):
            raise TaskcacheError(
                f"Tfds('{name}') slices one split twice. Name the parts, as {{'validation':"
                " 'train[90%:]'}."
            )
        self.columns = None if columns is None else Columns(columns)
        seqio.DataSource.__init__(self, self._slices)

    @property
    def splits(self) -> Sequence[str]:
        if not self._slices and self._on_disk() is None:
            raise TaskcacheError(
                f"The TFDS dataset '{self.name}' is not on disk. List its splits= to have it"
                " fetched."
            )
        return list(self._slices or self._builder().info.splits)

    @property
    def supports_arbitrary_sharding(self) -> bool:
        return True

    def stored_files(self, split: str) -> list[str]:
        """The files that hold a split; none if the dataset is not on disk."""
        if not self._on_disk():
            return []
        return [str(part.filename) for part in self._info(split).file_instructions]

    def num_input_examples(self, split: str) -> int | None:
        return self._info(split).num_examples if self._on_disk() else None

    def list_shards(self, split: str) -> list[str]:
        """Equal slices, whatever the files."""
        info = self._info(split)
        whole = self._builder().info
        size = (
            int(whole.dataset_size) * info.num_examples // max(1, whole.splits.total_num_examples)
        )
        count = min(max(len(info.file_instructions), size // _UNIT_BYTES), info.num_examples)
        return [
            f"{self.name} {self._slices.get(split, split)}, part {index + 1} of {count}"
            for index in range(count)
        ]

    def get_dataset(
        self,
        split: str = "train",
        shuffle: bool = True,
        seed: int | None = None,
        shard_info: seqio.ShardInfo | None = None,
        **unused: Any,
    ) -> tf.data.Dataset:
        """The split's examples. As in seqio, `shuffle` changes the order of the files alone."""
        total, part = self._info(split).num_examples, self._slices.get(split, split)
        host, hosts = (shard_info.index, shard_info.num_shards) if shard_info else (0, 1)
        if 1 < hosts <= total:
            part, hosts = tfds.even_splits(part, hosts)[host], 1
        shuffle = shuffle and hosts == 1
        order = {} if shuffle else {"interleave_cycle_length": 1}
        config = tfds.ReadConfig(
            shuffle_seed=seed,
            try_autocache=False,
            skip_prefetch=True,
            enable_ordering_guard=False,
            **order,
        )
        dataset = self._builder().as_dataset(part, shuffle_files=shuffle, read_config=config)
        dataset = dataset.shard(hosts, host) if hosts > 1 else dataset
        if self.columns is None:
            return dataset
        columns, known = self.columns, list(seqio.flatten_dict(dataset.element_spec, "."))
        for name in columns.names:
            if name not in known and not (
                name.rpartition(".")[0] in known and name.rpartition(".")[2].isdecimal()
            ):
                raise TaskcacheError(
                    f"'{self.name}' has no column '{name}', only {known}.{suggestion(name, known)}"
                )
        self._check_scalar(seqio.flatten_dict(dataset.element_spec, "."))

        def select(example: dict[str, Any]) -> dict[str, tf.Tensor]:
            flat = seqio.flatten_dict(example, ".")
            return columns.features(
                {name: _text(flat, name) for name in columns.names}, tf.strings.join
            )

        return dataset.map(tf_data.without_autograph(select))

    def _check_scalar(self, specs: Mapping[str, Any]) -> None:
        for name in self.columns.names if self.columns else ():
            if name in specs and specs[name].shape.rank:
                raise TaskcacheError(
                    f"'{name}' of '{self.name}' is a list, not text. Name one item, as '{name}.0'."
                )

    def _info(self, split: str) -> Any:
        available = self._builder().info.splits
        try:
            return available[self._slices.get(split, split)]
        except (KeyError, ValueError, AssertionError) as error:
            wanted = self._slices.get(split, split)
            raise TaskcacheError(
                f"'{self.name}' has the splits {list(available)}, and no '{wanted}': {error}"
            ) from None

    def _on_disk(self) -> Any:
        try:
            return _read_only(self.name, seqio_private.tfds_data_dir() or self.data_dir)
        except tfds.core.DatasetNotFoundError:
            return None

    def _builder(self) -> Any:
        if builder := self._on_disk():
            return builder
        folder = seqio_private.tfds_data_dir() or self.data_dir
        dataset = self.name.split(":")[0].split("/")[0]
        if dataset not in tfds.list_builders(with_community_datasets=False):
            raise TaskcacheError(
                f"TFDS has no dataset '{self.name}', in {folder or 'its default folder'} or to"
                " fetch."
            )
        try:
            tfds.builder(self.name, data_dir=folder).download_and_prepare()
        except (OSError, tfds.download.DownloadError) as error:
            raise TransientError(f"Cannot fetch the TFDS dataset '{self.name}': {error}") from None
        return _read_only(self.name, folder)

    def __repr__(self) -> str:
        return f"Tfds({self.name!r})"


@functools.cache
def _read_only(name: str, data_dir: str | None) -> Any:
    """`tfds.builder` would ask the network about community datasets and public copies."""
    return tfds.core.read_only_builder.builder_from_files(name, data_dir=data_dir)


def _text(example: Mapping[str, tf.Tensor], name: str) -> tf.Tensor:
    parent, _, index = name.rpartition(".")
    value = example[name] if name in example else example[parent][int(index)]
    if value.dtype.is_floating:
        return tf.strings.as_string(value, shortest=True)
    return value if value.dtype == tf.string else tf.strings.as_string(value)
