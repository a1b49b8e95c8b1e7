import numpy as np
import pytest
import seqio

import tasks
from tasks import input_types as types
from tests import helpers
from tests.helpers import plain, rows, write

PLAIN = {
    "dense_vector": (2, [0.5, 1.0]),
    "sparse_binary_vector": (9, [8, 0]),
    "integer_value": (3, 2),
    "sparse_vector": (9, [(4, 0.5)]),
}


def source_of(input_types, samples, **arguments):
    return tasks.Provider(
        tasks.provider(input_types)(lambda settings, name: iter(samples)),
        write("a.txt", "x"),
        **arguments,
    )


def test_every_type_survives_the_cache_and_batches(tool):
    declared, sample = {}, {}
    for kind, (size, value) in PLAIN.items():
        for suffix, nested in {
            "": value,
            "_sequence": [value, value],
            "_sub_sequence": [[value], [], [value, value]],
        }.items():
            declared[kind + suffix], sample[kind + suffix] = (
                getattr(types, kind + suffix)(size),
                nested,
            )
    task = tasks.Task(
        "t", source_of({**declared, "note": types.text()}, [{**sample, "note": "hi"}])
    )
    tasks.register(task)
    tool()
    expected = {**sample, "note": b"hi"}
    for name, ids, values in (
        ("", [4], [0.5]),
        ("_sequence", [[4], [4]], [[0.5], [0.5]]),
        ("_sub_sequence", [[[4]], [], [[4], [4]]], [[[0.5]], [], [[0.5], [0.5]]]),
    ):
        expected |= {f"sparse_vector{name}": ids, f"sparse_vector{name}_values": values}
    by_seqio = seqio.Task("t", task.source, {}, [seqio.CacheDatasetPlaceholder()])
    for reader, use_cached in ((task, False), (task, True), (by_seqio, True)):
        assert plain(reader.get_dataset(None, use_cached=use_cached)) == [expected]
    (batch,) = tasks.Loader(
        "t",
        {"integer_value_sequence": 4},
        use_cached=True,
        shuffle=False,
        num_epochs=1,
        batch_size=2,
    )
    assert batch["is_example"].tolist() == [True, False]
    assert batch["integer_value_sequence"].tolist() == [[2, 2, 0, 0], [0] * 4]
    assert batch["dense_vector_sub_sequence"].shape == (2, 3, 2, 2)
    assert batch["dense_vector_sub_sequence_lengths_1"].tolist() == [[1, 0, 2], [0, 0, 0]]


def test_a_row_is_a_dict_a_tuple_or_one_value():
    two = {"words": types.integer_value_sequence(9), "label": types.integer_value(2)}
    assert (
        rows(source_of(two, [{"label": 1, "words": [3]}, (np.array([3]), True)]))
        == [{"words": [3], "label": 1}] * 2
    )
    assert (
        rows(source_of({"words": two["words"]}, [[3], (3,), ([3],), {"words": [3]}]))
        == [{"words": [3]}] * 4
    )


@pytest.mark.parametrize(
    ("kind", "good", "bad", "cause"),
    [
        (types.integer_value(2), 1, 2, "outside 0 to 1"),
        (types.integer_value_sequence(5), [], [1.5], "whole numbers"),
        (types.dense_vector(2), [1, 2], [1.0], "dimension 1, not 2"),
        (types.dense_vector_sequence(1), [], [[float("nan")]], "NaN"),
        (types.sparse_binary_vector(5), [], [3, 3], "id 3 repeated"),
        (types.sparse_vector_sequence(5), [[]], [[(-1, 1.0)]], "value -1"),
        (types.text(), "", None, "must be a string"),
    ],
)
def test_values_are_checked(kind, good, bad, cause):
    samples = [{"x": good}, {"x": bad}]
    with pytest.raises(tasks.TaskcacheError, match=f"a.txt, row 2: the field 'x' .*{cause}"):
        rows(source_of({"x": kind}, samples))
    assert len(rows(source_of({"x": kind}, samples, on_bad_row="skip"))) == 1


def test_a_holdout_does_not_go_by_a_label_in_targets():
    fields = {"text": types.text(), "targets": types.integer_value(3)}
    source = source_of(fields, [(f"text {n}", n % 3) for n in range(90)], holdout={"test": 0.3})
    for split in ("train", "test"):
        assert {row["targets"] for row in rows(source, split)} == {0, 1, 2}


def test_a_pool_that_spans_several_files_loses_nothing():
    @tasks.provider({"n": types.integer_value(99)}, pool_size=7)
    def numbers(settings, file_name):
        yield from range(int(file_name), int(file_name) + 3)

    source = tasks.Provider(numbers, [write(str(start), "x") for start in range(0, 18, 3)])
    assert sorted(x["n"] for x in plain(tasks.Task("t", source).get_dataset())) == list(range(18))


def test_one_flat_call_defines_the_splits():
    helpers.write_code(
        "mine.py",
        """
        import tasks
        calls = []

        def hook(settings, file_list, is_train, offset=0):
            calls.append((len(file_list), is_train))
            settings.offset, settings.input_types = offset, {"n": tasks.input_types.integer_value(999)}

        @tasks.provider(init_hook=hook, pool_size=4, keep_in_memory=True)
        def numbers(settings, file_name):
            calls.append(file_name)
            yield from (int(line) + settings.offset for line in open(file_name))
    """,
    )
    write("data/1.txt", list(range(20)))
    write("data/2.txt", list(range(20, 40)))
    write("data/test.list", "2.txt\r\n\r\n")
    source = tasks.Provider(
        "mine.numbers",
        {"train": "data/*.txt"},
        {"test": {"offset": 100}},
        file_list={"test": "data/test.list"},
    )
    task = tasks.Task("t", source)
    assert [x["n"] for x in plain(task.get_dataset(None, "test", shuffle=True))] == list(
        range(120, 140)
    )
    batches = list(tasks.Loader(task, {}, shuffle=True, num_epochs=2, batch_size=16))
    seen = np.concatenate([batch["n"] for batch in batches]).tolist()
    assert sorted(seen[:40]) == sorted(seen[40:]) == list(range(40))
    assert len({n // 4 for n in seen[:4]}) == 1 and seen[:20] != sorted(seen[:20])
    calls = __import__("mine").calls
    assert sorted(call for call in calls if isinstance(call, tuple)) == [(1, False), (2, True)]
    assert calls.count("data/1.txt") == 1
