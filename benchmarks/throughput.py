"""Ten times gcide, imports apart: against bare sentencepiece, and against Hugging Face `datasets`."""

import concurrent.futures
import glob
import json
import os
import pathlib
import shutil

from benchmarks import harness, inputs


def build(kind: str, pattern: str, vocabulary: str, flags: list[str], times: int = 2) -> tuple[float, int]:
    import cache_tool

    cache_tool.startup.import_library()
    pathlib.Path("one.gin").write_text(
        f"t/Task.source = @{kind}()\nt/{kind}.files = {pattern!r}\nt/Task.vocabulary = {vocabulary!r}\n"
    )
    runs = []
    for _ in range(times):
        shutil.rmtree("one_cache", ignore_errors=True)
        seconds, status = harness.timed(
            lambda: cache_tool.main(["--gin_file=one.gin", "--output_cache_dir=one_cache", *flags]), 1
        )
        assert status == 0
        runs.append(seconds)
    return min(runs), json.loads(pathlib.Path("one_cache/t/stats.train.json").read_text())["targets_tokens"]


def bare_sentencepiece(pattern: str) -> tuple[float, int]:
    """Its fastest form here: a batch for each thread, as NumPy. The lines are read beforehand."""
    import sentencepiece

    lines = [line for path in glob.glob(pattern) for line in pathlib.Path(path).read_bytes().splitlines()]
    batches = [lines[start : start + 2048] for start in range(0, len(lines), 2048)]
    model = sentencepiece.SentencePieceProcessor(model_file=inputs.T5)

    def count(batch: list[bytes]) -> int:
        return sum(map(len, model.encode(batch, num_threads=1, return_type="numpy")))

    with concurrent.futures.ThreadPoolExecutor(harness.CORES) as pool:
        return harness.timed(lambda: sum(pool.map(count, batches)), 2, 60)


def hugging_face(pattern: str) -> tuple[float, int]:
    os.environ["HF_HUB_OFFLINE"] = "1"
    import datasets
    import pyarrow.compute as pc
    import tokenizers

    for folder in ("hf_work", "hf_saved"):
        shutil.rmtree(folder, ignore_errors=True)
    tokenizers.set_max_threads(1)
    tokenizer = tokenizers.Tokenizer.from_file(inputs.GPT2).compile()

    def encode(batch):
        return {"ids": [encoding.ids for encoding in tokenizer.encode_batch(batch["text"], add_special_tokens=False)]}

    def work():
        rows = datasets.Dataset.from_text(glob.glob(pattern), cache_dir="hf_work", num_proc=harness.CORES)
        rows = rows.map(encode, batched=True, num_proc=harness.CORES)
        rows.shuffle(seed=0).save_to_disk("hf_saved", num_proc=harness.CORES)
        return rows

    seconds, rows = harness.timed(work, 1)
    return seconds, pc.sum(pc.list_value_length(rows.data["ids"])).as_py()


def run() -> None:
    many = inputs.repeated(10, 80)
    bare = harness.call(bare_sentencepiece, many)
    harness.compare(
        "T5, one file", harness.call(build, "Text", inputs.repeated(10, 1), inputs.T5, []), "sentencepiece", bare
    )
    ours = harness.call(build, "Text", many, inputs.T5, [])
    harness.compare("T5, 80 files", ours, "sentencepiece", bare)
    counting = harness.call(build, "Text", many, inputs.T5, ["--enable_char_counts"])
    harness.compare("T5, --enable_char_counts", counting, "without", ours)
    harness.compare(
        "GPT-2", harness.call(build, "Text", many, inputs.GPT2, []), "datasets", harness.call(hugging_face, many)
    )
