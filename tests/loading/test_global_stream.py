"""One stream for all hosts: what they read, and what it tells of a batch."""

import collections
import itertools
import json
import pathlib

import numpy as np
import pytest
import seqio
import tensorflow as tf

import tasks
from tasks import Loader, preprocessors
from tasks.cache import storage
from tests import helpers
from tests.helpers import decode, prose, text_task, write

P, CACHE, LM = seqio.preprocessors, seqio.CacheDatasetPlaceholder(), seqio.LMFeatureConverter
TRAIN = {"use_cached": True, "shuffle": True, "num_epochs": None}
ONCE = {**TRAIN, "num_epochs": 1}


@pytest.fixture
def bytes_read(monkeypatch):
    """By the kind of file."""
    read, sizes = storage.read_ranges, collections.Counter()

    def counting(buffer, ranges):
        for path, _, size in ranges:
            sizes["rows" if "rows" in pathlib.Path(path).name else "shards"] += size
        return read(buffer, ranges)

    monkeypatch.setattr(storage, "read_ranges", counting)
    return sizes


def joined(loaders, steps):
    """The hosts' batches of each step, in host order."""
    return [
        {name: [row for batch in batches for row in batch[name].tolist()] for name in batches[0]}
        for batches in itertools.islice(zip(*loaders, strict=True), steps)
    ]


@seqio.map_over_dataset(num_seeds=1)
def seeded_cut(example, seed):
    return {"targets": example["targets"][tf.random.stateless_uniform([], seed, 0, 9, tf.int32) :]}


@seqio.map_over_dataset
def stateful_cut(example):
    return {"targets": example["targets"][tf.random.uniform([], 0, 9, tf.int32) :]}


class OwnConverter(LM):
    pass


@pytest.mark.parametrize(
    ("steps", "converter", "options"),
    [
        ([P.append_eos, preprocessors.prefix_lm], seqio.PrefixLMFeatureConverter(), {}),
        ([preprocessors.span_corruption], seqio.EncDecFeatureConverter(), {"num_epochs": None}),
        ([seeded_cut], None, {}),
        ([stateful_cut], LM(), {"use_cached": False}),
        ([lambda dataset: seeded_cut(dataset.shuffle(50))], LM(), {}),
        ([P.append_eos], OwnConverter(), {}),
        ([stateful_cut], LM(), {"use_cached": False, "source": seqio.TextLineDataSource}),
    ],
)
def test_hosts_agree_whatever_their_number_and_tensorflows_seed(
    tool, small_groups, steps, converter, options
):
    for part in range(3):
        write(f"t/{part}.txt", prose(300)[part::3])
    options = {**ONCE, **options, "global_batch_size": 6}
    source = options.pop("source", tasks.Text)({"train": "t/*.txt"})
    naming = (
        [] if isinstance(source, tasks.Text) else [seqio.map_over_dataset(lambda x: {"targets": x})]
    )
    steps = [*naming, P.tokenize, CACHE, *steps]
    tasks.register(tasks.Task("t", source, None, steps, vocabulary=tasks.vocabulary("bytes", 10)))
    tool()
    lengths = dict.fromkeys(converter.TASK_FEATURES if converter else ["targets"], 100)

    def batches(host, hosts, state=None, steps=50):
        tf.random.set_seed(host or None)
        loader = Loader("t", lengths, converter, shard_info=seqio.ShardInfo(host, hosts), **options)
        loader.set_state(state or loader.get_state())
        return list(itertools.islice(loader, steps)), loader.get_state()

    try:
        expected = joined([batches(0, 1, steps=54)[0]], 99)
        first, state = batches(1, 3, steps=4)
        assert joined([first], 4) == [{k: v[2:4] for k, v in each.items()} for each in expected[:4]]
        assert joined([batches(host, 2, state)[0] for host in range(2)], 99) == expected[4:] != []
    finally:
        tf.random.set_seed(None)


def test_a_dataset_with_a_seed_ignores_tensorflows():
    task = text_task("t", prose(50), preprocessors=[P.tokenize, seeded_cut])
    try:
        orders = [
            tf.random.set_seed(n) or helpers.plain(task.get_dataset(seed=1)) for n in (None, 5)
        ]
    finally:
        tf.random.set_seed(None)
    assert orders[0] == orders[1]


@pytest.mark.parametrize(
    "steps", [None, [P.tokenize, CACHE, P.append_eos, preprocessors.concatenate]]
)
def test_one_host_of_many_reads_little_and_checks_it(tool, bytes_read, steps):
    text_task("t", [f"{n} " * 200 for n in range(3000)], preprocessors=steps)
    tool()
    (shard,) = pathlib.Path("cache/t").glob("*.tfrecord-*")

    def rows(host, hosts):
        info = seqio.ShardInfo(host, hosts)
        loader = Loader(
            "t", {"targets": 900}, LM(), shard_info=info, global_batch_size=1024, **ONCE
        )
        return np.stack([batch["decoder_target_tokens"] for batch in loader])

    whole = rows(0, 1)
    assert (rows(1000, 1024) == whole[:, 1000:1001]).all()
    bytes_read.clear()
    assert (rows(5, 64) == whole[:, 80:96]).all()
    assert 0 < bytes_read["shards"] < shard.stat().st_size / 16
    shard.write_bytes(shard.read_bytes().replace(b"7 ", b"8 "))
    with pytest.raises(tasks.TaskcacheError, match="fails its checksum"):
        rows(5, 64)


def test_scalars_and_several_sequences_are_fetched_with_their_examples(tool, small_groups):
    types = tasks.input_types
    fields = {"inputs": types.text(), "targets": types.text(), "label": types.integer_value(999)}
    generator = tasks.provider(fields)(
        lambda _, name: ((f"q{n}" * 900, f"a{n}", n) for n in range(99))
    )
    tasks.register(tasks.Task("t", tasks.Provider(generator, write("t", "")), vocabulary="bytes"))
    tool()
    labels = []
    for host in range(3):
        options = {"shard_info": seqio.ShardInfo(host, 3), "global_batch_size": 9, **ONCE}
        for batch in Loader("t", {"inputs": 7, "targets": 7}, **options):
            for label, inputs, targets in zip(
                batch["label"], batch["inputs"], batch["targets"], strict=True
            ):
                assert (decode(inputs), decode(targets)) == ((f"q{label}" * 3)[:6], f"a{label}")
                labels.append(label)
    assert sorted(labels) == list(range(99))


def test_skipping_reads_no_shard_and_gives_what_reading_would(tool, small_groups, bytes_read):
    text_task("t", prose(900))
    tool()
    reading, skipping = (
        Loader("t", {"targets": 64}, LM(), batch_size=4, **TRAIN) for _ in range(2)
    )
    bytes_read.clear()
    skipping.skip(300)
    origins = skipping.origins()
    assert bytes_read["rows"] and not bytes_read["shards"]
    collections.deque(itertools.islice(reading, 300), 0)
    assert (reading.origins(), reading.get_state()) == (origins, skipping.get_state())
    assert joined([reading], 20) == joined([skipping], 20)


@pytest.mark.parametrize("use_cached", [False, True])
@pytest.mark.parametrize(
    ("converter", "batching"),
    [
        (LM(), {"global_batch_size": 8}),
        (LM(pack=False), {"max_tokens": 500}),
        (None, {"batch_size": 9}),
    ],
)
def test_origins_and_task_ids_name_each_segment(
    tool, small_groups, sizes, use_cached, converter, batching
):
    sizes(piece_bytes=1000)
    lines = {"a/0.txt": ["", *prose(90)], "a/1.txt": prose(200)[90:], "b.txt": ["one", "two"]}
    for path, content in lines.items():
        write(path, content)
    tasks.register(tasks.Task("a", tasks.Text("a/*"), vocabulary="bytes"))
    steps = [P.tokenize, CACHE, seqio.map_over_dataset(lambda x: x), P.append_eos]
    tasks.register(tasks.Task("b", tasks.Text("b.txt"), None, steps, vocabulary="bytes"))
    tool()
    options = {**ONCE, **batching, "use_cached": use_cached, "task_ids": True}
    seen = []
    for host in range(2):
        mixture = tasks.Mixture("m", ["a", "b"], 1)
        loader = Loader(
            mixture, {"targets": 200}, converter, shard_info=seqio.ShardInfo(host, 2), **options
        )
        for batch in loader:
            tokens = batch["decoder_target_tokens" if converter else "targets"]
            for row, ids, origins in zip(tokens, batch["task_ids"], loader.origins(), strict=True):
                texts = [lines[file][line - 1] for _, file, line in origins]
                assert decode(row) == "".join(texts)
                names = [
                    each.task
                    for each, text in zip(origins, texts, strict=True)
                    for _ in text.encode() + b"."
                ]
                assert [loader.task_names[index] for index in ids[ids >= 0]] == names
                assert ((ids < 0) == (row == 0)).all()
                seen += origins
    assert len(seen) == len(set(seen)) == 202


@pytest.mark.parametrize("use_cached", [False, True])
def test_a_window_of_joined_documents_names_them_all(tool, small_groups, use_cached):
    lines = prose(300)
    text_task(
        "t", lines, preprocessors=[P.tokenize, CACHE, P.append_eos, preprocessors.concatenate]
    )
    tool()
    loader = Loader("t", {"targets": 150}, **{**ONCE, "use_cached": use_cached})
    for row in loader:
        (origins,) = loader.origins()
        ids = row["targets"][: row["targets_lengths"]]
        parts = np.split(ids, np.flatnonzero(ids[:-1] == 1) + 1)
        for part, origin in zip(parts, origins, strict=True):
            assert bytes((part[part > 1] - 3).tolist()) in lines[origin.line - 1].encode()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shard_info": seqio.ShardInfo(0, 3)}, "among 3 hosts"),
        ({"seed": 0}, "shared_seed= in place of seed="),
        ({"max_tokens": 99}, "global_batch_size or max_tokens"),
        ({"batch_size": 2}, "batch_size or global_batch_size"),
        ({"sample_fn": tf.data.Dataset.sample_from_datasets}, "sample_fn"),
        ({"task_ids": True, "feature_converter": OwnConverter()}, "cannot tell an example's task"),
    ],
)
def test_what_a_global_stream_cannot_have(options, message):
    mixture = tasks.Mixture("m", [text_task("t", ["x"])], 1, options.pop("sample_fn", None))
    with pytest.raises(tasks.TaskcacheError, match=message):
        Loader(mixture, {"targets": 8}, shuffle=True, num_epochs=1, global_batch_size=8, **options)


def test_a_state_keeps_its_sizes_and_rates_when_the_defaults_change(
    tool, small_groups, sizes, monkeypatch
):
    text_task("a", prose(900))
    text_task("b", [line * 3 for line in prose(200)])
    tool()

    def make():
        mixture = tasks.Mixture("m", ["a", "b"], 1, unit="tokens")
        return Loader(mixture, {"targets": 64}, LM(), global_batch_size=4, **TRAIN)

    saving = make()
    saving.skip(20)
    state = json.dumps(saving.get_state(), sort_keys=True)
    sizes(group_tokens=5000, least_window_tokens=500, joined_examples=5)
    monkeypatch.setattr("tasks.mixing.delivery._STAND_IN_EXAMPLES", 3)
    restored = make()
    assert restored.get_state()["phases"] != saving.get_state()["phases"]
    restored.set_state(json.loads(state))
    assert joined([restored], 600) == joined([saving], 600)
