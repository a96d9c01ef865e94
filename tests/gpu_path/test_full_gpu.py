"""What a scope asks of TensorFlow's allocator."""

from tensorflow.python.eager import context


def test_an_allocation_that_does_not_fit_fails_without_waiting():
    options = context.context().config.gpu_options.experimental
    assert options.disallow_retry_on_allocation_failure
