"""The benchmarks' tasks. Each `plain_` one is the same job in seqio alone."""

import glob
import pathlib

import seqio
import tensorflow as tf

from benchmarks.inputs import T5

P, CACHE = seqio.preprocessors, seqio.CacheDatasetPlaceholder()
FEATURE = seqio.Feature(seqio.SentencePieceVocabulary(T5, 100))


@seqio.map_over_dataset
def as_targets(line):
    return {"targets": tf.strings.strip(line)}


@seqio.map_over_dataset
def as_pair(line):
    parts = tf.strings.split(line, "\t", maxsplit=1)
    return {"inputs": parts[0], "targets": parts[1]}


def add(name, pattern, first=as_targets, features=("targets",)):
    steps = [first, P.tokenize, CACHE, P.append_eos_after_trim]
    seqio.TaskRegistry.add(name, seqio.TextLineDataSource({"train": pattern}), dict.fromkeys(features, FEATURE), steps)


add("plain_gcide", "corpus/gcide/*.txt")
add("plain_books", "corpus/books/*.txt")
add("plain_pairs", "corpus/pairs/train.tsv", as_pair, ("inputs", "targets"))
LANGUAGES = {f"plain_{pathlib.Path(path).stem}": path for path in sorted(glob.glob("corpus/handbook/*.txt"))}
for language, path in LANGUAGES.items():
    add(language, path)
seqio.MixtureRegistry.add("plain_handbook", list(LANGUAGES), default_rate=seqio.mixing_rate_num_examples)
