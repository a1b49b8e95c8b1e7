import seqio
import tensorflow as tf

import tasks

ENDING = "!"


@seqio.map_over_dataset
def shout(example):
    return {"targets": tf.strings.upper(example["targets"]) + ENDING}


source = tasks.Text({"train": "tiny.txt", "validation": "tiny.txt"})
steps = [
    shout,
    seqio.preprocessors.tokenize,
    seqio.CacheDatasetPlaceholder(),
    seqio.preprocessors.append_eos,
]
tasks.register(tasks.Task("tiny", source, preprocessors=steps, vocabulary="bytes"))
