"""A pass over web-like documents at 2,048 tokens: on one host, on one of 64, and skipped."""

import pathlib
import time

import numpy as np

from benchmarks import harness, inputs

LENGTH, ROWS_PER_HOST = 2048, 32
_TOKENS = "web_tokens"


def _loader(hosts: int = 1, converter: str | None = "LM"):
    harness.import_library()
    import seqio

    import tasks

    tasks.load("web.gin") if "web" not in seqio.TaskRegistry.names() else None
    seqio.set_global_cache_dirs(["web_cache"])
    return tasks.Loader(
        "web",
        {"targets": LENGTH},
        {"LM": seqio.LMFeatureConverter(), "CausalLM": tasks.CausalLM(), None: None}[converter],
        use_cached=True,
        shuffle=True,
        num_epochs=1,
        global_batch_size=ROWS_PER_HOST * hosts,
        shard_info=seqio.ShardInfo(hosts // 2, hosts),
    )


def read(hosts: int, skips: bool = False, converter: str = "LM"):
    """The result is the pass's processor seconds, bytes read, and share of places with a token."""
    import psutil

    passes = []
    for _ in range(6):
        loader, rows = _loader(hosts, converter), 0
        before = time.perf_counter(), time.process_time(), psutil.Process().io_counters().read_chars
        if skips:
            loader.skip(10**9)
        for batch in loader:
            rows += len(next(iter(batch.values()))) * hosts
        after = time.perf_counter(), time.process_time(), psutil.Process().io_counters().read_chars
        passes.append(np.subtract(after, before))
    seconds, processor, size = np.min(passes, axis=0)
    return seconds, [processor, size, rows and loader.counts()["web"]["tokens"] / rows / LENGTH]


def write_tokens():
    """The same tokens as datatrove stores them: end to end, in two bytes each."""
    pathlib.Path(_TOKENS).mkdir(exist_ok=True)
    with open(f"{_TOKENS}/0.ds", "wb") as file:
        for batch in _loader(converter=None):
            is_token = np.arange(LENGTH) < batch["targets_lengths"][:, None]
            file.write(batch["targets"][is_token].astype(np.uint16).tobytes())
    return 0, None


def read_with_datatrove():
    """Plain windows in their stored order, without positions or batches: its fastest way."""
    from datatrove.utils.dataset import DatatroveFolderDataset

    def work():
        windows = DatatroveFolderDataset(_TOKENS, LENGTH - 1, filename_pattern="*.ds")
        return sum(len(windows[index]["input_ids"]) for index in range(len(windows)))

    return harness.timed(work, 6, patience=10)


def run() -> None:
    statements = ["web/Task.source = @JsonLines()", f"web/JsonLines.files = {inputs.WEB!r}"]
    statements += [f"web/Task.vocabulary = {inputs.GPT2!r}", "web/Task.keep_text = False"]
    pathlib.Path("web.gin").write_text("\n".join(statements))
    harness.command("-m", "cache_tool", "--gin_file=web.gin", "--output_cache_dir=web_cache")
    harness.call(write_tokens)
    python = harness.environment("datatrove", *inputs.DATATROVE)
    one, causal, theirs = harness.in_turns(
        lambda: harness.call(read, 1),
        lambda: harness.call(read, 1, False, "CausalLM"),
        lambda: harness.call(read_with_datatrove, python=python),
    )
    harness.compare("web, CausalLM", causal, "seqio's LM", one, None)
    harness.compare("web, packed rows", one, "datatrove", theirs, None)
    harness.compare("web, skipped", harness.call(read, 1, True), "read", one, None)
    processor, size, fill = one.result
    part_processor, part_size, _ = harness.call(read, 64).result
    print(f"Rows are {fill:.2%} full.")
    print(
        f"One host of 64 takes 1/{processor / part_processor:.1f} of {processor:.2f} processor"
        f" seconds, and reads 1/{size / part_size:.1f} of {size / 1e6:.0f} MB."
    )
