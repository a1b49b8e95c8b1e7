"""Tasks in seqio alone, each with a step of its own before the cache.

Both sides cache and read these.
"""

import glob
import pathlib

import seqio
import tensorflow as tf

from benchmarks.inputs import FEW_TASKS, T5

P, CACHE = seqio.preprocessors, seqio.CacheDatasetPlaceholder()
FEATURE = seqio.Feature(seqio.SentencePieceVocabulary(T5, 100))
FLOATS = seqio.Feature(seqio.PassThroughVocabulary(0), add_eos=False, dtype=tf.float32)


@seqio.map_over_dataset
def as_targets(line):
    return {"targets": tf.strings.strip(line)}


@seqio.map_over_dataset
def as_pair(line):
    parts = tf.strings.split(line, "\t", maxsplit=1)
    return {"inputs": parts[0], "targets": parts[1]}


@seqio.map_over_dataset
def as_floats(line):
    return {"targets": tf.strings.to_number(tf.strings.split(line))}


def add(name, pattern, first=as_targets, features=("targets",), feature=FEATURE):
    steps = [first, P.tokenize, CACHE, P.append_eos_after_trim]
    seqio.TaskRegistry.add(
        name, seqio.TextLineDataSource({"train": pattern}), dict.fromkeys(features, feature), steps
    )


def add_mixture(name, paths):
    members = {f"{name}_{pathlib.Path(path).stem}": path for path in paths}
    for member, path in members.items():
        add(member, path)
    seqio.MixtureRegistry.add(name, list(members), default_rate=seqio.mixing_rate_num_examples)


for case in ("gcide", "books", "toy", "tiny", "short", "long"):
    add(case, f"corpus/{case}/*.txt")
add("cjk", "corpus/cjk/*.txt", feature=seqio.Feature(seqio.ByteVocabulary()))
add("floats", "corpus/floats/*.txt", as_floats, feature=FLOATS)
add("pairs", "corpus/pairs/train.tsv", as_pair, ("inputs", "targets"))
add_mixture("handbook", sorted(glob.glob("corpus/handbook/*.txt")))
add_mixture("many", [f"corpus/many/{index}.txt" for index in range(FEW_TASKS)])
