import collections
import functools
import itertools
import json

import pytest
import seqio
import tensorflow as tf

import tasks
from tests import helpers
from tests.helpers import plain, prose, text_task, texts, write

P, CACHE = seqio.preprocessors, seqio.CacheDatasetPlaceholder()
LINES = prose(300)


@seqio.map_over_dataset
def pair(example):
    return {"inputs": example["targets"], "targets": tf.strings.upper(example["targets"])}


@pytest.mark.parametrize(
    "steps",
    [
        [P.tokenize, CACHE, P.append_eos],
        [pair, P.tokenize, CACHE, P.append_eos_after_trim],
        [
            functools.partial(P.rekey, key_map={"inputs": "targets", "targets": None}),
            P.tokenize_and_append_eos,
            CACHE,
        ],
        [
            pair,
            CACHE,
            functools.partial(P.tokenize, copy_pretokenized=False),
            P.truncate_inputs_left,
            P.append_eos,
        ],
        [
            P.tokenize,
            CACHE,
            lambda ds: ds.skip(2).filter(lambda x: tf.size(x["targets"]) > 9),
            P.append_eos,
        ],
    ],
)
def test_steps_mean_what_they_do_in_seqio(tool, sentence_model, steps):
    task = text_task(
        "t",
        LINES,
        "test",
        preprocessors=steps,
        vocabulary=seqio.SentencePieceVocabulary(sentence_model),
    )
    tool()
    lengths = {"inputs": 7, "targets": 12}
    expected = seqio.Task("t", task.source, task.output_features, steps).get_dataset(
        lengths, "test", shuffle=False
    )
    for use_cached in (False, True):
        assert plain(task.get_dataset(lengths, "test", use_cached, shuffle=False)) == plain(
            expected
        )


def test_by_default_targets_are_split_and_pairs_are_trimmed():
    whole = text_task("lm", ["abcdefgh", "xy"])
    ids = [
        example["targets"] for example in plain(whole.get_dataset({"targets": 4}, shuffle=False))
    ]
    assert ids == [[100, 101, 102, 103], [104, 105, 106, 107], [1], [123, 124, 1]]
    pairs = tasks.Task(
        "qa",
        tasks.Table(write("qa.csv", ["q,a", "abcdef,x"]), {"inputs": "q", "targets": "a"}),
        vocabulary="bytes",
    )
    (example,) = plain(pairs.get_dataset({"inputs": 3, "targets": 3}))
    assert (example["inputs"], example["targets"]) == ([100, 101, 1], [123, 1])


def test_defaults_over_a_seqio_source_and_a_vocabulary_without_batches(tool):
    source = seqio.TextLineDataSource({"train": write("a.txt", ["b a"])})
    task = tasks.Task("t", source, vocabulary=seqio.FullCodepointVocabulary())
    tasks.register(task)
    tool()
    for use_cached in (False, True):
        assert [
            x["targets"]
            for x in plain(task.get_dataset({"targets": 3}, use_cached=use_cached, shuffle=False))
        ] == [[98, 32, 97], [0xE005]]
    assert isinstance(task.replace(name="u"), tasks.Task)


def test_inputs_that_would_be_left_out_are_an_error():
    task = text_task(
        "t",
        ["x"],
        preprocessors=[P.tokenize, seqio.map_over_dataset(lambda x: {**x, "inputs": x["targets"]})],
    )
    with pytest.raises(tasks.TaskcacheError, match="output_features"):
        task.get_dataset(None)


@pytest.mark.parametrize("use_cached", [False, True])
def test_each_epoch_has_every_example_once_in_a_new_order(tool, small_windows, use_cached):
    task = text_task("t", LINES, shuffle_buffer_size=10)
    tool("--min_shards=3")
    dataset = task.get_dataset(None, use_cached=use_cached, seed=0, num_epochs=2)
    seen = texts(dataset)
    assert sorted(seen[:300]) == sorted(seen[300:]) == sorted(LINES)
    assert seen[:300] != seen[300:]
    assert texts(dataset) != seen
    assert texts(task.get_dataset(None, use_cached=use_cached, seed=0, num_epochs=2)) == seen


@pytest.mark.parametrize("kind", ["cached", "uncached", "foreign source", "foreign step"])
def test_hosts_with_their_own_seeds_get_equal_disjoint_parts(tool, small_windows, kind):
    write("1.txt", LINES[:200])
    write("2.txt", LINES[200:])
    source = (
        seqio.TextLineDataSource({"train": "*.txt"})
        if kind == "foreign source"
        else tasks.Text("*.txt")
    )
    steps = [lambda ds: ds.take(1000), P.tokenize, CACHE] if kind == "foreign step" else None
    task = tasks.Task("t", source, preprocessors=steps, vocabulary="bytes", shuffle_buffer_size=10)
    tasks.register(task)
    tool()
    parts = [
        texts(
            task.get_dataset(
                None, use_cached=kind == "cached", seed=h, shard_info=seqio.ShardInfo(h, 7)
            )
        )
        for h in range(7)
    ]
    assert sorted(line for part in parts for line in part) == sorted(LINES)
    assert {len(part) for part in parts} == {42, 43}


@pytest.mark.parametrize("hosts", [2, 7])
@pytest.mark.parametrize("kind", [tasks.Task, seqio.Task])
def test_hosts_get_disjoint_parts_of_enough_files_and_of_too_few(kind, hosts):
    for part in range(4):
        write(f"{part}.txt", LINES[part::4])
    steps = [lambda dataset: dataset.take(1000), P.tokenize, CACHE]
    task = kind("t", tasks.Text("*.txt"), {"targets": seqio.Feature(helpers.BYTES)}, steps)
    parts = [
        texts(task.get_dataset(None, seed=h, shard_info=seqio.ShardInfo(h, hosts)))
        for h in range(hosts)
    ]
    assert sorted(line for part in parts for line in part) == sorted(LINES)


@pytest.mark.parametrize("takes_seed", [False, True])
def test_hosts_get_disjoint_parts_of_a_function_that_shuffles(takes_seed):
    lines = tf.data.Dataset.from_tensor_slices(LINES)

    def seeded(split, shuffle_files, seed=None):
        return lines.shuffle(300, seed)

    def unseeded(split, shuffle_files):
        return lines.shuffle(300) if shuffle_files else lines

    source = seqio.FunctionDataSource(seeded if takes_seed else unseeded, ["train"])
    task = tasks.Task("t", source, vocabulary="bytes")
    parts = [texts(task.get_dataset(seed=h, shard_info=seqio.ShardInfo(h, 2))) for h in range(2)]
    assert sorted(parts[0] + parts[1]) == sorted(LINES)


@pytest.mark.parametrize("index", [-1, 2])
def test_a_host_that_would_repeat_anothers_part_is_refused(index):
    with pytest.raises(tasks.TaskcacheError, match="0 <= index < num_shards"):
        text_task("t", LINES).get_dataset(shard_info=seqio.ShardInfo(index, 2))


def test_a_large_source_is_divided_by_pieces(sizes):
    sizes(shared_bytes=0, kept_bytes=0, piece_bytes=1000)
    task = text_task("t", LINES)
    parts = [
        texts(task.get_dataset(None, seed=h, shard_info=seqio.ShardInfo(h, 3))) for h in range(3)
    ]
    assert sorted(line for part in parts for line in part) == sorted(LINES)


@pytest.mark.parametrize("foreign", [False, True])
def test_a_checkpoint_restores_the_iterator(tool, small_windows, foreign):
    steps = [
        P.tokenize,
        CACHE,
        *([lambda ds: ds.filter(lambda x: True)] if foreign else []),
        P.append_eos,
    ]
    text_task("t", LINES, preprocessors=steps, shuffle_buffer_size=10)
    text_task("u", ["other"])
    tasks.register(tasks.Mixture("m", ["t", "u"], 1))
    tool()
    for name in ("t", "m"):
        make = functools.partial(
            seqio.get_mixture_or_task(name).get_dataset,
            {"targets": 99},
            use_cached=True,
            num_epochs=None,
        )
        first, second = iter(make()), iter(make())
        collections.deque((next(first) for _ in range(130)), 0)
        tf.train.Checkpoint(it=second).read(tf.train.Checkpoint(it=first).write("saved"))
        assert [helpers.decode(next(first)["targets"].numpy()) for _ in range(400)] == [
            helpers.decode(next(second)["targets"].numpy()) for _ in range(400)
        ]


@pytest.mark.parametrize("count", [300, 3000])
def test_a_checkpoint_is_refused_for_other_files(count):
    task = text_task("t", prose(count))
    first = iter(task.get_dataset(seed=0, num_epochs=None))
    next(first)
    saved = tf.train.Checkpoint(it=first).write("saved")
    write("t.txt", ["new", *prose(count)])
    second = iter(task.get_dataset(seed=0, num_epochs=None))
    tf.train.Checkpoint(it=second).read(saved)
    with pytest.raises(tf.errors.OpError, match="other data"):
        collections.deque(itertools.islice(second, 20_000), 0)


def test_the_evaluator_scores_a_cached_split(tool):
    def accuracy(targets, predictions):
        return {
            "accuracy": sum(t == p for t, p in zip(targets, predictions, strict=True))
            / len(targets)
        }

    source = tasks.Table(
        {"validation": write("v.csv", ["q,a", "1,one", "2,two"])}, {"inputs": "q", "targets": "a"}
    )
    tasks.register(tasks.Task("qa", source, vocabulary="bytes", metric_fns=[accuracy]))
    tool()
    evaluator = seqio.Evaluator("qa", seqio.EncDecFeatureConverter(pack=False), use_cached=True)

    def predict(dataset, **unused):
        return [(int(index), helpers.BYTES.encode("one")) for index, _ in dataset]

    metrics, *_ = evaluator.evaluate(compute_metrics=True, step=0, predict_fn=predict)
    assert metrics.result() == {"qa": {"accuracy": 0.5}}


def test_missing_things_are_named(tool):
    task = text_task("t", ["x"])
    with pytest.raises(tasks.TaskcacheError, match="python -m cache_tool --tasks=t"):
        task.get_dataset(None, use_cached=True)
    with pytest.raises(tasks.TaskcacheError, match="Did you mean 'train'"):
        task.get_dataset(None, "trian")
    with pytest.raises(tasks.TaskcacheError, match="is taken"):
        text_task("t", ["x"])
    tool()
    with pytest.raises(KeyError, match="--enable_char_counts"):
        seqio.mixing_rate_num_characters(task, char_count_name="targets_chars")


def test_a_label_beside_targets_does_not_turn_splitting_into_trimming():
    types = tasks.input_types
    fields = {"targets": types.text(), "label": types.integer_value(9), "v": types.dense_vector(1)}
    generator = tasks.provider(fields)(lambda settings, name: iter([("abcde", 7, [0.5])]))
    task = tasks.Task("t", tasks.Provider(generator, write("a.txt", "x")), vocabulary="bytes")
    for reader in (task, seqio.Task("t", task.source, task.output_features, task.preprocessors)):
        examples = plain(reader.get_dataset({"targets": 4}, shuffle=False))
        assert [(helpers.decode(x["targets"]), x["label"], x["v"]) for x in examples] == [
            ("abcd", 7, [0.5]),
            ("e", 7, [0.5]),
        ]


def test_of_several_strings_none_is_tokenized_unasked():
    source = tasks.Table(write("a.csv", ["text,label", "good,1"]), ["text", "label"])
    task = tasks.Task("t", source, vocabulary="bytes")
    with pytest.raises(tasks.TaskcacheError, match=r"output_features=\['text'\]"):
        task.get_dataset()
    (example,) = plain(task.replace(output_features=["text"]).get_dataset())
    assert (helpers.decode(example["text"]), example["label"]) == ("good", b"1")


@pytest.mark.parametrize(
    "spoil",
    [
        lambda text: f"Doc: {text}",
        lambda text: str([text]).lower(),
        lambda text: json.dumps(str(text)),
        lambda text: tf.cond(text == "", lambda: text, lambda: text + "{}".format(text)),  # noqa: UP032
        tf.function(lambda text: f"Doc: {text}" + text),
    ],
)
def test_a_tensor_formatted_into_a_string_is_an_error(tool, spoil):
    step = seqio.map_over_dataset(lambda example: {"targets": spoil(example["targets"])})
    task = text_task("t", ["x"], preprocessors=[step, P.tokenize, CACHE])
    tool(fails="formats a tensor into a Python string")
    with pytest.raises(tasks.TaskcacheError, match="formats a tensor"):
        task.get_dataset()
    with pytest.raises(tasks.TaskcacheError, match="formats a tensor"):
        next(tasks.Loader(task, {"targets": 8}, shuffle=False, num_epochs=1))


def test_a_tensors_description_may_stand_in_the_data_or_in_a_message(tool):
    @seqio.map_over_dataset
    def checked(example):
        tf.debugging.assert_none_equal(example["targets"], "", message=f"{example} is empty")
        return example

    line = 'Why do I get Tensor("args_0:0", shape=(), dtype=string)?'
    task = text_task("t", [line], preprocessors=[checked, P.tokenize, CACHE])
    tool()
    assert texts(task.get_dataset(use_cached=True)) == [line]
