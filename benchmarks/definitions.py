"""Tasks in seqio alone, each with a step of its own before the cache. Both sides read these."""

import seqio
import tensorflow as tf

from benchmarks.inputs import T5

FEATURE = seqio.Feature(seqio.SentencePieceVocabulary(T5, 100))


@seqio.map_over_dataset
def as_targets(line):
    return {"targets": tf.strings.strip(line)}


for case in ("gcide", "books"):
    seqio.TaskRegistry.add(
        case,
        seqio.TextLineDataSource({"train": f"corpus/{case}/*.txt"}),
        {"targets": FEATURE},
        [
            as_targets,
            seqio.preprocessors.tokenize,
            seqio.CacheDatasetPlaceholder(),
            seqio.preprocessors.append_eos_after_trim,
        ],
    )
