"""A program must end, also while TensorFlow's threads are reading ahead in Python."""

from tests import helpers

PROGRAM = """
    import sys, time
    import seqio, tasks

    @tasks.provider(input_types={"targets": tasks.input_types.integer_value_sequence(9)})
    def slow(settings, path):
        while True:
            time.sleep(0.1)
            yield from [{"targets": [3] * 500}] * 1000

    task = tasks.Task("t", tasks.Provider(slow, "program.py"))
    datasets = [
        task.get_dataset({"targets": 4}, shuffle=False),
        tasks.max_token_bucketize(task.get_dataset({"targets": 4}, shuffle=False), 64),
    ]
    iterators = [iter(dataset.prefetch(10**6)) for dataset in datasets]
    for iterator in iterators:
        next(iterator)
    sys.exit(7)
"""


def test_a_program_ends_with_its_own_status_while_iterators_read_ahead():
    helpers.python(helpers.write_code("program.py", PROGRAM), status=7)
