"""One pass over the same cache, against seqio and Grain. Results count and sum the real tokens."""

import functools
import importlib.util
import pathlib
import sys
import types

import numpy as np

from benchmarks import harness

_BATCH = 32
_ONE_PASS = {"use_cached": True, "shuffle": True, "num_epochs": 1, "seed": 0}
_LENGTHS = {"gcide": {"targets": 512}, "books": {"targets": 8192}}
_IDS = {"inputs", "targets", "encoder_input_tokens", "decoder_target_tokens"}


def _task(case: str):
    harness.import_library()
    import seqio

    import benchmarks.definitions  # noqa: F401

    seqio.add_global_cache_dirs(["loading_cache"])
    return seqio.get_mixture_or_task(case)


def _tally(batches) -> tuple[int, int]:
    arrays = (batch[name] for batch in batches for name in _IDS.intersection(batch))
    return tuple(np.sum([(np.count_nonzero(each), each.sum()) for each in arrays], 0).tolist())


def _batches(task, lengths, converter, is_ours: bool) -> tuple[int, int]:
    import seqio

    import tasks

    if is_ours:
        return _tally(tasks.Loader(task, lengths, converter, batch_size=_BATCH, **_ONE_PASS))
    dataset = seqio.get_dataset(task, lengths, converter, **_ONE_PASS)
    return _tally(dataset.batch(_BATCH).prefetch(2).as_numpy_iterator())


def packed(case: str, is_ours: bool):
    task = _task(case)
    import seqio

    converter = seqio.LMFeatureConverter()
    return harness.timed(functools.partial(_batches, task, _LENGTHS[case], converter, is_ours))


def examples(case: str, is_ours: bool):
    task = _task(case)
    import tasks

    if is_ours:
        task = tasks.Task(task.name, task.source, task.output_features, task.preprocessors)
    read = functools.partial(task.get_dataset, _LENGTHS[case], **_ONE_PASS)
    return harness.timed(lambda: _tally(read().as_numpy_iterator()))


def packed_with_grain(case: str):
    """Grain gets the tokens in memory, shuffled, and only packs and batches them."""
    task = _task(case)
    import grain

    import tasks

    rows = tasks.Loader(task, _LENGTHS[case], **_ONE_PASS)
    finished = [{"targets": row["targets"][: row["targets_lengths"]].copy()} for row in rows]

    def work(bins: int):
        options = grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)
        source = grain.MapDataset.source(finished).to_iter_dataset(options)
        packer = grain.experimental.FirstFitPackIterDataset(
            source, length_struct=_LENGTHS[case], num_packing_bins=bins
        )
        return _tally(packer.batch(_BATCH))

    return min(harness.timed(functools.partial(work, bins)) for bins in (128, 1024))


def span_corruption(step_is_ours: bool, reader_is_ours: bool):
    task = _task("gcide")
    import seqio

    import tasks

    step = tasks.preprocessors.span_corruption if step_is_ours else _span_corruption_of_t5()
    task = task.replace(
        preprocessors=[*task.preprocessors[:3], step, task.preprocessors[3]],
        output_features=dict.fromkeys(["inputs", "targets"], task.output_features["targets"]),
    )
    lengths, converter = {"inputs": 512, "targets": 114}, seqio.EncDecFeatureConverter(pack=False)
    return harness.timed(functools.partial(_batches, task, lengths, converter, reader_is_ours))


def _span_corruption_of_t5():
    """From its file alone, since the whole package imports much that is not installed."""
    sys.modules.setdefault("babel", types.ModuleType("babel"))
    folder = pathlib.Path(importlib.util.find_spec("t5").origin).parent
    spec = importlib.util.spec_from_file_location("t5_steps", folder / "data/preprocessors.py")
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.span_corruption


def run() -> None:
    flags = "--module_import=benchmarks.definitions", "--output_cache_dir=loading_cache"
    harness.command("-m", "cache_tool", *flags)
    for case in _LENGTHS:
        for label, function in (("get_dataset", examples), ("packed batches", packed)):
            ours, theirs = (harness.call(function, case, is_ours) for is_ours in (True, False))
            harness.compare(f"{case}, {label}", ours, "seqio", theirs)
        harness.compare(f"{case}, {label}", ours, "Grain", harness.call(packed_with_grain, case))
    python = harness.beside_ours("t5", "t5==0.9.4")
    theirs = harness.call(span_corruption, False, False, python=python)
    for label, is_ours in (("T5's span_corruption", False), ("our span_corruption", True)):
        timing = harness.call(span_corruption, is_ours, True, python=python)
        harness.compare(f"{label} in a Loader", timing, "T5's in seqio", theirs, _as_many)


def _as_many(ours: list[int], theirs: list[int]) -> bool:
    """The noise is random, and T5's step cuts its windows elsewhere."""
    return abs(ours[0] / theirs[0] - 1) < 0.01
