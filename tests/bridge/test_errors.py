"""What a user sees of a bad row that TensorFlow has carried."""

import pickle

import pytest
import tensorflow as tf

import tasks
from tests import helpers

PROGRAM = """
    import sys, seqio, tasks
    tasks.register(tasks.Task("t", tasks.Text("bad.txt"), vocabulary="bytes"))
    dataset = seqio.get_dataset("t", {"targets": 8}, seqio.LMFeatureConverter())
    print("reading", file=sys.stderr)
    next(iter(dataset))
"""


@pytest.mark.parametrize("read", [list, lambda dataset: list(dataset.as_numpy_iterator())])
def test_the_error_is_ours_and_tensorflows_with_only_our_words(read):
    task = tasks.Task("t", tasks.Text(helpers.write("bad.txt", b"ok\n\xff\n")), vocabulary="bytes")
    with pytest.raises(tf.errors.OpError) as caught:
        read(task.get_dataset())
    assert isinstance(caught.value, tasks.TaskcacheError)
    assert str(caught.value) == caught.value.message == caught.value.cause
    assert caught.value.cause.startswith("bad.txt, line 2:") and "\n" not in caught.value.cause
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


def test_under_seqios_converter_it_is_printed_once():
    helpers.write("bad.txt", b"ok\n\xff\n")
    _, err = helpers.python(helpers.write_code("program.py", PROGRAM), status=1)
    printed = err.partition("reading\n")[2]
    assert printed.count("bad.txt, line 2") == 1
    assert len(printed.splitlines()) < 30
