"""What a user sees of a bad row that TensorFlow has carried."""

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
def test_the_error_has_our_words_and_no_traceback(read):
    task = tasks.Task("t", tasks.Text(helpers.write("bad.txt", b"ok\n\xff\n")), vocabulary="bytes")
    with pytest.raises(tf.errors.OpError, match="bad.txt, line 2:") as caught:
        read(task.get_dataset())
    assert "Traceback" not in caught.value.message


def test_under_seqios_converter_it_is_printed_once():
    helpers.write("bad.txt", b"ok\n\xff\n")
    _, err = helpers.python(helpers.write_code("program.py", PROGRAM), status=1)
    printed = err.partition("reading\n")[2]
    assert printed.count("bad.txt, line 2") == 1
    assert len(printed.splitlines()) < 30
