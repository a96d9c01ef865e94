"""The graphs that TensorFlow's devices really run."""

import tensorflow as tf
from tensorflow.python.eager import context


def executed(run):
    """The placed, optimized and partitioned graph of each function that `run` first calls."""
    context.enable_run_metadata()
    try:
        # Graphs that an earlier recording left behind come out with the next function's.
        tf.function(lambda: tf.random.uniform(()))()
        context.export_run_metadata()
        run()
        return context.export_run_metadata().function_graphs
    finally:
        context.disable_run_metadata()
