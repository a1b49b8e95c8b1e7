"""TFDS datasets and Python generators, each as our source and as seqio's,
in tasks named `KIND_CASE_SIDE`.
"""

import functools
import glob
import pathlib

import seqio
import tensorflow as tf
import tensorflow_datasets as tfds

import tasks
from benchmarks.definitions import CACHE, FEATURE, P
from benchmarks.inputs import SIZES

IDS = {"targets": seqio.Feature(seqio.PassThroughVocabulary(256), False)}


class Entries(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.0.0")

    def _info(self):
        return tfds.core.DatasetInfo(
            builder=self, features=tfds.features.FeaturesDict({"targets": tf.string})
        )

    def _split_generators(self, manager):
        return {case: self._generate_examples(case) for case in SIZES}

    def _generate_examples(self, case):
        lines = (
            line for path in _files(case) for line in pathlib.Path(path).read_bytes().splitlines()
        )
        return enumerate({"targets": line} for line in lines)


def prepare() -> None:
    Entries(data_dir="tfds").download_and_prepare(
        download_config=tfds.download.DownloadConfig(try_download_gcs=False)
    )


def _files(case: str) -> list[str]:
    return sorted(glob.glob(f"corpus/{case}/*.txt"))


def _first_bytes(path: str):
    return ({"targets": list(line[:40])} for line in pathlib.Path(path).read_bytes().splitlines())


@tasks.provider(input_types={"targets": tasks.input_types.integer_value_sequence(256)})
def first_bytes(settings, path):
    return _first_bytes(path)


def _in_tf_data(case: str, split, shuffle_files, seed=None):
    spec = {"targets": tf.TensorSpec([None], tf.int32)}
    return tf.data.Dataset.from_generator(
        lambda: (example for path in _files(case) for example in _first_bytes(path)),
        output_signature=spec,
    )


for case in SIZES:
    theirs = seqio.TfdsDataSource("entries:1.0.0", "tfds", {"train": case}, read_only=True)
    seqio.TaskRegistry.add(f"tfds_{case}_seqio", theirs, {"targets": FEATURE}, [P.tokenize, CACHE])
    ours = tasks.Tfds("entries", "1.0.0", {"train": case}, data_dir="tfds")
    tasks.register(tasks.Task(f"tfds_{case}_ours", ours, {"targets": FEATURE}, [P.tokenize, CACHE]))
    theirs = seqio.FunctionDataSource(functools.partial(_in_tf_data, case), ["train"])
    seqio.TaskRegistry.add(f"generator_{case}_seqio", theirs, IDS, [CACHE])
    tasks.register(
        tasks.Task(
            f"generator_{case}_ours", tasks.Provider(first_bytes, _files(case)), IDS, [CACHE]
        )
    )
