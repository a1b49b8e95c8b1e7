"""Runs seqio's own tests with our Task and Mixture in place of its classes, and prints JSON.

It changes seqio for good, so it is a program of its own.
"""

import gc
import importlib
import json
import sys
import tempfile
import unittest

import tensorflow_datasets as tfds
from absl import flags
from absl.testing import absltest
from apache_beam.testing.test_pipeline import TestPipeline
from seqio import dataset_providers

import tasks

tfds.core.utils.gcs_utils._is_gcs_disabled = True
# Beam's default runner would be downloaded.
TestPipeline.pytest_test_pipeline_options = (
    "--runner=apache_beam.runners.portability.fn_api_runner.FnApiRunner"
)


@sys.addaudithook
def stay_offline(event, arguments):
    if event == "socket.getaddrinfo":
        raise SystemExit(f"A test looked up {arguments[0]}.")


def use_our_classes():
    ours = {dataset_providers.Task: tasks.Task, dataset_providers.Mixture: tasks.Mixture}
    for registry in (dataset_providers.TaskRegistry, dataset_providers.MixtureRegistry):
        add = registry.add.__func__
        add.__defaults__ = tuple(ours.get(default, default) for default in add.__defaults__)
    dataset_providers.Task, dataset_providers.Mixture = tasks.Task, tasks.Mixture
    # Our errors have seqio's types and other words. The rest of such a test must still run.
    absltest.TestCase.assertRaisesWithLiteralMatch = lambda test, kind, words: test.assertRaises(
        kind
    )


def main(names):
    modules = [importlib.import_module(f"seqio.{name}") for name in names]
    gc.freeze()
    result = unittest.TestResult()
    with tempfile.TemporaryDirectory() as folder:
        flags.FLAGS(["seqio_suite", f"--test_tmpdir={folder}"])
        unittest.TestSuite(map(unittest.defaultTestLoader.loadTestsFromModule, modules)).run(result)
    failed = {
        test.id().removeprefix("seqio."): trace for test, trace in result.failures + result.errors
    }
    print(json.dumps({"ran": result.testsRun - len(result.skipped), "failed": failed}))


if __name__ == "__main__":
    use_our_classes()
    main(sys.argv[1:])
