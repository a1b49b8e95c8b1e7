"""A user's per-example steps, which run on one window after another."""

import functools

import pytest
import seqio
import tensorflow as tf

import tasks
from tests import helpers

P = seqio.preprocessors


@pytest.mark.parametrize("declared", [False, True])
@pytest.mark.parametrize("global_seed, op_seed", [(3, None), (None, 3), (None, None)])
def test_stateful_noise_does_not_repeat_from_window_to_window(global_seed, op_seed, declared):
    def noise(example):
        draw = functools.partial(tf.random.uniform, [2], 0, 1 << 30, tf.int32, op_seed)
        return {
            "targets": tf.cond(tf.size(example["targets"]) > 0, draw, draw) if declared else draw()
        }

    step = (
        tasks.preprocessors.per_example(lambda ds: ds.map(noise))
        if declared
        else seqio.map_over_dataset(noise)
    )
    task = helpers.text_task("t", ["x"] * 3000, preprocessors=[P.tokenize, step])
    tf.random.set_seed(global_seed)
    try:
        loader = tasks.Loader(task, {"targets": 2}, shuffle=True, num_epochs=3, batch_size=1000)
        assert len({tuple(row) for batch in loader for row in batch["targets"]}) == 9000
    finally:
        tf.random.set_seed(None)


def test_noise_from_a_tf_function_resumes_exactly():
    helpers.write("t.txt", ["x"] * 3000)

    def loader():
        draw = tf.function(lambda: tf.random.uniform([2], 0, 1 << 30, tf.int32, seed=3))
        step = seqio.map_over_dataset(lambda _: {"targets": draw()}, num_parallel_calls=1)
        task = tasks.Task(
            "t", tasks.Text("t.txt"), preprocessors=[P.tokenize, step], vocabulary="bytes"
        )
        return tasks.Loader(task, {"targets": 2}, shuffle=False, num_epochs=25, batch_size=70_000)

    unbroken, resumed = loader(), loader()
    next(unbroken)
    resumed.set_state(unbroken.get_state())
    assert (next(resumed)["targets"] == next(unbroken)["targets"]).all()


def test_a_per_example_step_may_read_its_input_again():
    def twice(dataset):
        assert next(iter(dataset.take(1)), None) is not None
        return dataset.concatenate(dataset)

    task = helpers.text_task(
        "t", ["ab", "cd"], preprocessors=[P.tokenize, tasks.preprocessors.per_example(twice)]
    )
    batch = next(tasks.Loader(task, {"targets": 2}, shuffle=False, num_epochs=1, batch_size=4))
    assert list(map(helpers.decode, batch["targets"])) == ["ab", "cd", "ab", "cd"]


def test_a_plain_map_is_traced_once_for_all_windows():
    traces = []

    @seqio.map_over_dataset
    def reverse(example):
        traces.append(1)
        return {"targets": example["targets"][::-1]}

    lines = [f"line {number}" for number in range(3000)]
    task = helpers.text_task("t", lines, preprocessors=[P.tokenize, reverse])
    loader = tasks.Loader(task, {"targets": 16}, shuffle=False, num_epochs=4, batch_size=1000)
    traces.clear()
    assert [helpers.decode(row)[::-1] for batch in loader for row in batch["targets"]] == lines * 4
    assert len(traces) == 1
