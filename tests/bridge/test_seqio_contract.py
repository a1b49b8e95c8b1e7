"""What programs written for seqio count on."""

import collections
import json

import pytest
import seqio
import tensorflow as tf
from seqio import experimental
from seqio import helpers as seqio_helpers

import tasks
from tests import helpers
from tests.helpers import prose, text_task, texts, write

P, CACHE = seqio.preprocessors, seqio.CacheDatasetPlaceholder()
# Those of seqio's test modules that make a Task or a Mixture.
MODULES = [
    "beam_utils_test",
    "dataset_providers_test",
    "evaluation_test",
    "experimental_test",
    "helpers_test",
    "sharded_evaluation_test",
    "task_registry_provenance_tracking_test",
    "utils_test",
]
# By their rows in docs/seqio.md.
DIFFERENCES = {
    "Drawing tasks": [
        "test_get_dataset_mix",
        "test_get_dataset_passthrough_features",
        "test_mixture_with_sample_fn",
        "test_add_fully_cached_mixture",
    ],
    "Shuffling": [
        "test_num_epochs",
        "test_cached_data_source_shuffle_buffer_default",
        "test_cached_data_source_shuffle_buffer_set",
    ],
    "Checks of output features": ["test_mixture_of_tasks_with_different_features"],
}
# seqio's own classes fail these too: protobuf no longer takes a bool for an int.
BROKEN_IN_SEQIO = {"test_dict_to_tfexample", "test_dict_to_tfexample_legacy"}


def test_seqios_own_tests_pass_on_our_classes():
    out, _ = helpers.python(str(helpers.ROOT / "tests/bridge/seqio_suite.py"), *MODULES)
    result = json.loads(out.splitlines()[-1])
    failed = {name.rpartition(".")[2]: trace for name, trace in result["failed"].items()}
    expected = {name for names in DIFFERENCES.values() for name in names}
    assert {n: trace for n, trace in failed.items() if n not in expected | BROKEN_IN_SEQIO} == {}
    assert failed.keys() >= expected
    assert result["ran"] > 200
    page = (helpers.ROOT / "docs/seqio.md").read_text()
    assert all(f"| {row} |" in page for row in DIFFERENCES)


@pytest.fixture
def mixture():
    text_task("a", ["aa", "ab", "ac"])
    source = tasks.Text({"train": write("b.txt", ["bb"]), "test": write("test.txt", ["bt"])})
    made = tasks.Mixture("m", [("a", 3), (tasks.Task("b", source, vocabulary="bytes"), 1)])
    tasks.register(made)
    return made


def test_seqios_helpers_take_our_mixture(tool, mixture, sentence_model):
    words = tasks.vocabulary(sentence_model)
    changed = seqio_helpers.mixture_or_task_with_new_vocab("m", "new", new_vocab=words)
    assert changed.rate_per_task_name == {"new.a": 3, "new.b": 1}
    drawn = helpers.plain(changed.get_dataset({"targets": 9}).take(200))
    assert {words.decode(example["targets"]) for example in drawn} == {"aa", "ab", "ac", "bb"}

    cut = seqio_helpers.mixture_or_task_with_truncated_data("m", "cut", split_sizes={"train": 2})
    assert set(texts(cut.get_dataset({"targets": 9}).take(200))) == {"aa", "ab", "bb"}

    test = seqio_helpers.mixture_with_missing_task_splits_removed("m", "test", "tested")
    assert texts(test.get_dataset(None, "test", num_epochs=1)) == ["bt"]

    cached = experimental.add_fully_cached_mixture("m", {"targets": 9})
    tool(f"--tasks={cached.name}")
    assert set(texts(cached.get_dataset(None, use_cached=True).take(200))) == {
        "aa",
        "ab",
        "ac",
        "bb",
    }


def test_seqios_helpers_do_not_turn_shares_of_tokens_into_shares_of_examples(mixture):
    with pytest.raises(tasks.TaskcacheError, match="shares of tokens"):
        by_tokens = mixture.replace(unit="tokens")
        seqio_helpers.mixture_or_task_with_truncated_data(by_tokens, "cut", split_sizes={})


@pytest.mark.parametrize("foreign", [[], [lambda dataset: dataset.take(9)]])
def test_an_optional_feature_that_a_task_does_not_make(foreign):
    """As T5's and FLAN's default features have."""
    features = {
        "inputs": seqio.Feature(helpers.BYTES, required=False),
        "targets": seqio.Feature(helpers.BYTES),
    }
    steps = [*foreign, P.tokenize, P.append_eos]
    for name in "ab":
        text_task(name, [name], output_features=features, preprocessors=steps)
    table = tasks.Table(write("qa.csv", ["inputs,targets", "q,c"]), ["inputs", "targets"])
    tasks.register(tasks.Task("qa", table, features, steps))
    once = {"shuffle": False, "num_epochs": 1}

    plain = tasks.Mixture("plain", ["a", "b"], 1)
    assert sorted(texts(plain.get_dataset(**once))) == ["a", "b"]
    (row,) = tasks.Loader(plain, {"targets": 4}, seqio.LMFeatureConverter(), **once)
    assert sorted(helpers.decode(row["decoder_target_tokens"])) == ["a", "b"]

    mixed = tasks.Mixture("mixed", ["a", "qa"], 1)
    examples = helpers.plain(mixed.get_dataset(**once))
    assert sorted(example["inputs"] for example in examples) == [[1], [116, 1]]
    rows = tasks.Loader(mixed, {"inputs": 2, "targets": 2}, **once)
    assert sorted(row["inputs"].tolist() for row in rows) == [[1, 0], [116, 1]]


@pytest.mark.parametrize("kind", [seqio.Task, tasks.Task])
def test_a_task_that_reads_our_source_in_tf_data_can_be_checkpointed(kind):
    for part in range(3):
        write(
            f"{part}.txt", [f"{copy} {line}" for copy in range(2) for line in prose(3000)[part::3]]
        )
    steps = (lambda dataset: dataset.skip(1), P.tokenize, CACHE)
    features = {"targets": seqio.Feature(helpers.BYTES)}
    task = kind("t", tasks.Text("*.txt"), features, steps, shuffle_buffer_size=5)
    assert task.preprocessors == steps
    first, second = (iter(task.get_dataset(None, seed=3, num_epochs=3)) for _ in range(2))
    collections.deque((next(first) for _ in range(7000)), 0)
    tf.train.Checkpoint(it=second).read(tf.train.Checkpoint(it=first).write("saved"))
    rest = [[example["targets_pretokenized"].numpy() for example in it] for it in (first, second)]
    assert rest[0] == rest[1]
    assert len(rest[0]) == 3 * (2 * len(prose(3000)) - 1) - 7000
