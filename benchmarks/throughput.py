"""Builds, imports apart: against the bare tokenizer, and against Hugging Face `datasets`."""

import concurrent.futures
import glob
import json
import os
import pathlib
import shutil

from benchmarks import harness, inputs


def build(
    kind: str, pattern: str, vocabulary: str, flags: list[str], times: int = 2
) -> tuple[float, int]:
    import cache_tool

    cache_tool.startup.take_over_process()
    pathlib.Path("one.gin").write_text(
        f"t/Task.source = @{kind}()\nt/{kind}.files = {pattern!r}\nt/Task.vocabulary ="
        f" {vocabulary!r}\n"
    )
    runs = []
    for _ in range(times):
        shutil.rmtree("one_cache", ignore_errors=True)
        seconds, status = harness.timed(
            lambda: cache_tool.main(["--gin_file=one.gin", "--output_cache_dir=one_cache", *flags]),
            1,
        )
        assert status == 0
        runs.append(seconds)
    return (
        min(runs),
        json.loads(pathlib.Path("one_cache/t/stats.train.json").read_text())["targets_tokens"],
    )


def bare_sentencepiece(pattern: str) -> tuple[float, int]:
    import sentencepiece

    model = sentencepiece.SentencePieceProcessor(model_file=inputs.T5)
    return _on_all_cores(
        lambda batch: sum(map(len, model.encode(batch, num_threads=1, return_type="numpy"))),
        pattern,
    )


def bare_tokenizers(pattern: str, vocabulary: str) -> tuple[float, int]:
    import numpy as np
    import tokenizers

    tokenizers.set_max_threads(1)
    tokenizer = tokenizers.Tokenizer.from_file(vocabulary).compile()

    def count(batch: list[str]) -> int:
        encodings = tokenizer.encode_batch(batch, add_special_tokens=False)
        return sum(len(np.from_dlpack(encoding.ids_dlpack)) for encoding in encodings)

    return _on_all_cores(count, pattern)


def _on_all_cores(count, pattern: str) -> tuple[float, int]:
    """A batch for each thread, which is the fastest form here. The lines are read beforehand."""
    lines = [
        line
        for path in glob.glob(pattern)
        for line in pathlib.Path(path).read_text("utf-8").split("\n")[:-1]
    ]
    batches = [lines[start : start + 2048] for start in range(0, len(lines), 2048)]
    with concurrent.futures.ThreadPoolExecutor(harness.CORES) as pool:
        return harness.timed(lambda: sum(pool.map(count, batches)), 2, 60)


def hugging_face(pattern: str, vocabulary: str) -> tuple[float, int]:
    """Ids go to `datasets` as lists and as arrays, and the faster counts."""
    os.environ["HF_HUB_OFFLINE"] = "1"
    import datasets
    import numpy as np
    import pyarrow.compute as pc
    import tokenizers

    tokenizers.set_max_threads(1)
    tokenizer = tokenizers.Tokenizer.from_file(vocabulary).compile()

    def measure(ids_of) -> tuple[float, int]:
        def encode(batch):
            return {
                "input_ids": list(
                    map(ids_of, tokenizer.encode_batch(batch["text"], add_special_tokens=False))
                )
            }

        def work():
            rows = datasets.Dataset.from_text(
                glob.glob(pattern), cache_dir="hf_work", num_proc=harness.CORES
            )
            rows = rows.map(encode, batched=True, num_proc=harness.CORES)
            rows.shuffle(seed=0).save_to_disk("hf_saved", num_proc=harness.CORES)
            return rows

        for folder in ("hf_work", "hf_saved"):
            shutil.rmtree(folder, ignore_errors=True)
        seconds, rows = harness.timed(work, 1)
        return seconds, pc.sum(pc.list_value_length(rows.data["input_ids"])).as_py()

    return min(
        measure(lambda encoding: encoding.ids),
        measure(lambda encoding: np.from_dlpack(encoding.ids_dlpack)),
    )


def ours(pattern: str, vocabulary: str, *flags: str) -> harness.Timing:
    return harness.call(build, "Text", pattern, vocabulary, flags)


def counting(label: str, *job: str) -> None:
    counted, plain = harness.in_turns(
        lambda: ours(*job, "--enable_char_counts"), lambda: ours(*job), 30
    )
    harness.compare(f"{label}, --enable_char_counts", counted, "without", plain)


def against_hugging_face(label: str, *job: str) -> None:
    timing, theirs = harness.in_turns(
        lambda: ours(*job), lambda: harness.call(hugging_face, *job), 30
    )
    harness.compare(label, timing, "datasets", theirs)
    harness.compare(label, timing, "tokenizers", harness.call(bare_tokenizers, *job))


def run() -> None:
    one, many, cjk = inputs.repeated(10, 1), inputs.repeated(10, 80), inputs.repeated(10, 80, "cjk")
    timing, bare = ours(one, inputs.T5), harness.call(bare_sentencepiece, many)
    harness.compare("T5, one file", timing, "sentencepiece", bare)
    harness.compare("T5, 80 files", ours(many, inputs.T5), "sentencepiece", bare)
    counting("T5", many, inputs.T5)
    for label, *job in (("GPT-2", many, inputs.GPT2), ("XLM-R on CJK", cjk, inputs.XLMR)):
        against_hugging_face(label, *job)
        counting(label, *job)
    against_hugging_face("GPT-2 on tiny", inputs.repeated(1, 1, "tiny"), inputs.GPT2)
