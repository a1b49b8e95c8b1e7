"""Builds, imports apart, against the bare tokenizer and other tools. Results are tokens."""

import concurrent.futures
import functools
import glob
import json
import os
import pathlib
import shutil

from benchmarks import harness, inputs
from benchmarks.inputs import GPT2, WEB


def build(kind: str, pattern: str, vocabulary: str, keep_text: bool = False, times: int = 3):
    import cache_tool

    cache_tool.startup.take_over_process()
    statements = [f"t/Task.source = @{kind}()", f"t/{kind}.files = {pattern!r}"]
    statements += [f"t/Task.vocabulary = {vocabulary!r}", f"t/Task.keep_text = {keep_text}"]
    pathlib.Path("one.gin").write_text("\n".join(statements))
    runs = []
    for _ in range(times):
        shutil.rmtree("one_cache", ignore_errors=True)
        flags = ["--gin_file=one.gin", "--output_cache_dir=one_cache"]
        seconds, status = harness.timed(functools.partial(cache_tool.main, flags), 1)
        assert status == 0
        runs.append(seconds)
    stats = json.loads(pathlib.Path("one_cache/t/stats.train.json").read_text())
    return min(runs), stats["targets_tokens"]


def bare_tokenizer(vocabulary: str, times: int = 3):
    """A batch for each thread, which is the fastest form here. The texts are in memory."""
    import numpy as np
    import tokenizers

    tokenizers.set_max_threads(1)
    tokenizer = tokenizers.Tokenizer.from_file(vocabulary).compile()
    texts = list(inputs.web_texts())
    batches = [texts[start : start + 256] for start in range(0, len(texts), 256)]

    def count(batch: list[str]) -> int:
        encodings = tokenizer.encode_batch(batch, add_special_tokens=False)
        return sum(len(np.from_dlpack(encoding.ids_dlpack)) for encoding in encodings)

    with concurrent.futures.ThreadPoolExecutor(harness.CORES) as pool:
        return harness.timed(lambda: sum(pool.map(count, batches)), times, 60)


def with_gigatoken():
    """Ids end to end in one file, with no shuffle, index or checksum."""
    import awkward
    import gigatoken

    tokenizer = gigatoken.Tokenizer(GPT2)

    def work() -> int:
        rows = tokenizer.encode_files(gigatoken.JsonlFileSource(sorted(glob.glob(WEB))))
        ids = awkward.to_numpy(awkward.flatten(rows))
        ids.astype("uint16").tofile("gigatoken.bin")
        return len(ids)

    return harness.timed(work, 3)


def with_datatrove():
    """A process for each core, which is faster than the tokenizer's own threads."""
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    from datatrove.executor import LocalPipelineExecutor
    from datatrove.pipeline.readers import JsonlReader
    from datatrove.pipeline.tokens import DocumentTokenizer

    shutil.rmtree("datatrove_work", ignore_errors=True)
    steps = [
        JsonlReader(os.path.dirname(WEB)),
        DocumentTokenizer("datatrove_work/ids", GPT2, eos_token="<|endoftext|>", batch_size=1000),
    ]
    options = {"tasks": harness.CORES, "start_method": "fork", "logging_dir": "datatrove_work/logs"}
    seconds, _ = harness.timed(LocalPipelineExecutor(steps, **options).run, 1)
    ids, ends = (_size(f"datatrove_work/ids/*.{suffix}") for suffix in ("ds", "index"))
    return seconds, ids // 2 - ends // 8


def with_datasets(pattern: str):
    """On our fast release of `tokenizers`, with ids as arrays, which beats lists."""
    os.environ["HF_HUB_OFFLINE"] = "1"
    import datasets
    import numpy as np
    import pyarrow.compute as pc
    import tokenizers

    tokenizers.set_max_threads(1)
    tokenizer = tokenizers.Tokenizer.from_file(GPT2).compile()

    def encode(batch):
        encodings = tokenizer.encode_batch(batch["text"], add_special_tokens=False)
        return {"input_ids": [np.from_dlpack(each.ids_dlpack) for each in encodings]}

    def work():
        processes = {"num_proc": harness.CORES}
        rows = datasets.Dataset.from_text(glob.glob(pattern), cache_dir="hf_work", **processes)
        rows = rows.map(encode, batched=True, **processes)
        rows.shuffle(seed=0).save_to_disk("hf_work/saved", **processes)
        return rows

    shutil.rmtree("hf_work", ignore_errors=True)
    seconds, rows = harness.timed(work, 1)
    return seconds, pc.sum(pc.list_value_length(rows.data["input_ids"])).as_py()


def _size(pattern: str) -> int:
    return sum(map(os.path.getsize, glob.glob(pattern)))


def _about_equal(ours: int, theirs: int) -> bool:
    """The others take a special token's spelling in the text for that token."""
    return abs(ours / theirs - 1) < 1e-3


def run() -> None:
    ours = functools.partial(harness.call, build)
    web, bare = harness.in_turns(
        lambda: ours("JsonLines", WEB, GPT2), lambda: harness.call(bare_tokenizer, GPT2)
    )
    harness.compare("web, GPT-2", web, "bare tokenizer", bare, _about_equal)
    print(f"{_size('one_cache/t/taskcache-segments/*/*') / web.result:.2f} bytes a token")
    for name, function, packages in (
        ("gigatoken", with_gigatoken, ("gigatoken==0.10.0", "huggingface-hub")),
        ("datatrove", with_datatrove, inputs.DATATROVE),
    ):
        theirs = harness.call(function, python=harness.environment(name, *packages))
        harness.compare("web, GPT-2", web, name, theirs, _about_equal)
    harness.compare("web, keeping its text", ours("JsonLines", WEB, GPT2, True), "without", web)
    print(f"{_size('one_cache/t/taskcache-segments/*/*') / web.result:.2f} bytes a token")
    for kind, suffix in (("JsonLines", "gz"), ("JsonLines", "zst"), ("Parquet", "parquet")):
        timing = ours(kind, f"corpus/formats/*.{suffix}", GPT2)
        harness.compare(f"web as .{suffix}", timing, ".jsonl", web)
    xlmr, bare = (
        ours("JsonLines", WEB, inputs.XLMR, False, 2),
        harness.call(bare_tokenizer, inputs.XLMR, 1),
    )
    harness.compare("web, XLM-R", xlmr, "bare tokenizer", bare, _about_equal)
    lines = inputs.GCIDE_TEN_TIMES
    timing, theirs = ours("Text", lines, GPT2, True), harness.call(with_datasets, lines)
    harness.compare("350 MB of short lines, GPT-2", timing, "datasets", theirs)
