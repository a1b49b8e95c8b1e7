"""The whole order against a slow model, and against literal batches."""

import itertools
import json
import os
import shutil

import numpy as np
import seqio
from hypothesis import given, settings
from hypothesis import strategies as st

import tasks
from tasks import preprocessors
from tasks.reading import sizes as order_sizes
from tests import helpers
from tests.helpers import write
from tests.loading import model

P = seqio.preprocessors
STEPS = {
    "split": [preprocessors.append_eos_and_fit],
    "trim": [P.append_eos_after_trim],
    "join": [P.append_eos, preprocessors.concatenate],
    "reverse": [
        seqio.map_over_dataset(lambda example: {"targets": example["targets"][::-1]}),
        preprocessors.append_eos_and_fit,
    ],
}
LINES = {"a": 150, "b": 60, "c": 25}
RATES = st.dictionaries(st.sampled_from("abc"), st.integers(1, 9), min_size=1).map(
    lambda rates: dict(sorted(rates.items()))
)
PHASES = st.lists(st.tuples(st.integers(1, 150), RATES), min_size=1, max_size=2).map(
    lambda phases: [(start * bool(n), rates) for n, (start, rates) in enumerate(phases)]
)
# Hosts, rows for each, steps, whether they are skipped; and what changes before.
LEGS = st.tuples(
    st.integers(1, 3),
    st.integers(1, 5),
    st.integers(0, 12),
    st.booleans(),
    st.none() | PHASES,
    st.booleans(),
)


def task(name, step="split"):
    steps = [P.tokenize, seqio.CacheDatasetPlaceholder(), *STEPS[step]]
    source = tasks.Text(f"{name}/*.txt")
    return tasks.Task(name, source, None, steps, shuffle_buffer_size=1, vocabulary="bytes")


def write_lines(name, part, count):
    lengths = np.random.default_rng(count).lognormal(3, 0.7, count).astype(int)
    write(f"{name}/{part}.txt", [f"{name}{part}.{n}" + "x" * k for n, k in enumerate(lengths)])


def segments_of(name):
    """A build's documents, as TensorFlow reads them, in the blocks that its index lists."""
    build, segments = helpers.build_of(task(name)), []
    paths, blocks = build.shard_paths("train"), build.index("train").blocks
    shards = iter(range(len(paths)))
    for segment in build.manifest.splits["train"].segments:
        segments.append([])
        for shard in itertools.islice(shards, len(segment.shard_bytes)):
            documents = iter(helpers.stored_ids(paths[shard]))
            sizes = blocks["examples"][blocks["shard"] == shard]
            segments[-1] += [list(itertools.islice(documents, size)) for size in sizes]
    return segments


def rows_of(loader, batch, pack):
    rows = []
    for n, tokens in enumerate(batch["decoder_target_tokens"]):
        segments = batch["decoder_segment_ids" if pack else "decoder_loss_weights"][n]
        masks = (segments == segment for segment in range(1, segments.max() + 1))
        rows.append(
            [(loader.task_names[batch["task_ids"][n][m][0]], tokens[m].tolist()) for m in masks]
        )
    return rows


def test_hosts_give_the_models_rows_through_stops_and_changes(tool, sizes):
    sizes(600, window_tokens=0, least_window_tokens=700, joined_examples=0)
    sizes(600, first_group_tokens=200, group_tokens=900, first_group_slots=0, group_slots=0)
    for name, count in LINES.items():
        write_lines(name, 0, count)
        tasks.register(task(name))
    tool()
    stored = {False: {name: segments_of(name) for name in LINES}}
    shutil.copytree("cache", "before")
    write_lines("a", 1, 70)
    tool()
    stored[True] = {name: segments_of(name) for name in LINES}

    def use_data(is_appended):
        if is_appended != os.path.exists("a/1.txt"):
            os.rename(*["a/1.txt", "1.txt"][:: -1 if is_appended else 1])
        seqio.set_global_cache_dirs(["cache" if is_appended else "before"])

    @settings(max_examples=50)
    @given(
        st.fixed_dictionaries(
            dict.fromkeys(LINES, st.sampled_from([*STEPS][:3] * 3 + ["reverse"]))
        ),
        st.integers(8, 90),
        st.booleans(),
        st.sampled_from([None, 1, 2]),
        st.integers(0, 9),
        PHASES,
        st.lists(LEGS, min_size=1, max_size=4),
    )
    def check(steps, length, pack, epochs, seed, phases, legs):
        members = {name: task(name, step) for name, step in steps.items()}
        used = order_sizes.DEFAULT
        models = {
            name: model.Task(name, stored[False][name], step, length, used, seed, epochs)
            for name, step in steps.items()
        }
        expected = model.Stream(models, phases, length, pack, used, seed)
        state, is_appended, read_appended = None, False, False
        for hosts, rows, count, skips, new_phases, appends in legs:
            is_appended |= appends and state is not None
            use_data(is_appended)
            models["a"].segments = stored[is_appended]["a"]
            if state and new_phases:
                phases = new_phases
            is_drawn = any("a" in rates for _, rates in phases)
            starts = {
                start: tasks.Mixture(f"m{start}", [(members[n], rates.get(n, 0)) for n in members])
                for start, rates in phases
            }
            loaders = [
                tasks.Loader(
                    tasks.Phases("run", starts, "examples"),
                    {"targets": length},
                    seqio.LMFeatureConverter(pack=pack),
                    use_cached=True,
                    shuffle=True,
                    num_epochs=epochs,
                    shard_info=seqio.ShardInfo(host, hosts),
                    global_batch_size=hosts * rows,
                    shared_seed=seed,
                    task_ids=True,
                )
                for host in range(hosts)
            ]
            for loader in loaders if state else ():
                loader.set_state(json.loads(state), allow=["rates", "tasks", "data"])
            if state and (new_phases or (is_drawn and is_appended and not read_appended)):
                expected.change(phases)
            read_appended |= is_drawn and is_appended
            for _ in range(count):
                wanted = expected.take(hosts * rows)
                if skips:
                    for loader in loaders:
                        loader.skip(1)
                    continue
                batches = [
                    (loader, batch) for loader in loaders for batch in itertools.islice(loader, 1)
                ]
                found = [row for loader, batch in batches for row in rows_of(loader, batch, pack)]
                assert found == (wanted and wanted + [[]] * (hosts * rows - len(wanted)))
            (state,) = {json.dumps(loader.get_state(), sort_keys=True) for loader in loaders}

    check()


def test_the_order_is_the_same_in_every_release(tool):
    """With the default sizes, over several groups and epochs, and windows of a small share."""
    write("a/0.txt", [f"{n:05}" + "x" * (n % 100 * 6) for n in range(9000)])
    write("b/0.txt", list("XYZ"))
    tasks.register(tasks.Mixture("m", [(task("a"), 1), (task("b"), 40)]))
    tool()
    options = {"shuffle": True, "num_epochs": None, "global_batch_size": 3}
    found = []
    for name, use_cached in (("m", True), ("a", False)):
        converter = seqio.LMFeatureConverter()
        loader = tasks.Loader(name, {"targets": 700}, converter, use_cached=use_cached, **options)
        for _ in range(4):
            found.append(
                [
                    helpers.decode(row).replace("x", "")[:24]
                    for row in next(loader)["decoder_target_tokens"]
                ]
            )
            loader.skip(600)
    assert found == [
        ["04493XZYXZZYXZXYYXZYXZ04", "08261YXZYYZXYZXZXYYXZXZY", "XZ0363904975"],
        ["XXZYYXZYZXXYZXYZYXZXZYYX", "ZX0292002494", "YX0031707097"],
        ["XX0561508899", "XY0845203562", "ZX0589206222"],
        ["XX0028103433", "XZYYXZZXYXYZZYXZXYZYXZXY", "ZZ0019101323"],
        ["0458901225", "0126604248", "0178308931"],
        ["0648801926", "0035405660", "0527402940"],
        ["0209503719", "0405903255", "0683604178"],
        ["0035003464", "0869500219", "026000217604537"],
    ]
