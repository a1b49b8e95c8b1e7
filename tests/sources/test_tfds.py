import numpy as np
import pytest
import seqio
import tensorflow_datasets as tfds

import tasks
from tests import helpers


class TinyQuestions(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.2.0")

    def _info(self):
        answers = tfds.features.Sequence({"text": tfds.features.Text()})
        features = tfds.features.FeaturesDict(
            {"question": tfds.features.Text(), "id": np.int64, "answers": answers}
        )
        return tfds.core.DatasetInfo(builder=self, features=features, disable_shuffling=True)

    def _split_generators(self, manager):
        return {"train": self._generate_examples(100), "test": self._generate_examples(3)}

    def _generate_examples(self, count):
        for i in range(count):
            yield (
                i,
                {"question": f"q{i}", "id": i, "answers": [{"text": f"a{i}"}, {"text": "other"}]},
            )


@pytest.fixture(scope="module")
def data_dir(tmp_path_factory):
    folder = str(tmp_path_factory.mktemp("tfds"))
    config = tfds.download.DownloadConfig(try_download_gcs=False, num_shards=3)
    TinyQuestions(data_dir=folder).download_and_prepare(download_config=config)
    return folder


def test_slices_and_columns_from_gin(tool, data_dir):
    helpers.write_code(
        "a.gin",
        """
        qa/Task.source = @Tfds()
        qa/Task.vocabulary = 'bytes'
        Tfds.name = 'tiny_questions'
        Tfds.version = '1.2.0'
        Tfds.splits = {'train': 'train[:90%]', 'validation': 'train[90%:]'}
        Tfds.columns = {'inputs': '{id}: {question}', 'targets': 'answers.text.0'}
    """,
    )
    tool("--gin_file=a.gin", f"--tfds_data_dir={data_dir}")
    task = seqio.TaskRegistry.get("qa")
    for use_cached in (False, True):
        validation = task.get_dataset(None, "validation", use_cached, shuffle=False)
        assert helpers.texts(validation, "inputs") == [f"{i}: q{i}" for i in range(90, 100)]
        parts = [
            helpers.texts(
                task.get_dataset(
                    None, use_cached=use_cached, seed=h, shard_info=seqio.ShardInfo(h, 4)
                )
            )
            for h in range(4)
        ]
        assert sorted(text for part in parts for text in part) == sorted(f"a{i}" for i in range(90))
        assert {len(part) for part in parts} == {22, 23}
    seqio.set_tfds_data_dir_override("a_host_without_it")
    assert len(list(task.get_dataset(None, use_cached=True))) == 90


def test_sizes_and_mistakes(data_dir):
    source = tasks.Tfds("tiny_questions", data_dir=data_dir)
    assert {split: source.num_input_examples(split) for split in source.splits} == {
        "train": 100,
        "test": 3,
    }
    for changes, message in (
        ({"columns": {"targets": "qestion"}}, "Did you mean 'question'"),
        ({"columns": {"targets": "answers.text"}}, "answers.text.0"),
        ({"splits": {"train": "dev"}}, "no 'dev'"),
        ({"name": "no_such_set", "splits": "train"}, "no dataset 'no_such_set'"),
    ):
        with pytest.raises(tasks.TaskcacheError, match=message):
            source.replace(**changes).get_dataset("train")


def test_seqios_own_tfds_source_is_cached(tool, data_dir):
    source = seqio.TfdsDataSource("tiny_questions:1.2.0", data_dir, read_only=True)
    steps = [
        lambda ds: seqio.preprocessors.rekey(ds, {"targets": "question"}),
        seqio.preprocessors.tokenize,
        seqio.CacheDatasetPlaceholder(),
    ]
    task = seqio.TaskRegistry.add("t", source, {"targets": seqio.Feature(helpers.BYTES)}, steps)
    tool()
    assert sorted(helpers.texts(task.get_dataset(None, use_cached=True))) == sorted(
        f"q{i}" for i in range(100)
    )
    assert "built" not in tool().out
