"""`tfmulti.Monitor`."""

import contextlib

import keras

from tfmulti import tables
from tfmulti.compat import callbacks
from tfmulti.diagnosis.monitor.fits import MonitoredFit
from tfmulti.diagnosis.monitor.loops import MonitoredLoop
from tfmulti.diagnosis.monitor.verdict import Report
from tfmulti.hardware.clusters.cluster import is_chief
from tfmulti.input import stopwatch
from tfmulti.log import logger
from tfmulti.training import watchers

Logs = dict[str, float] | None


class Monitor(keras.callbacks.Callback):
    """Measures a `fit`, and ends it with a verdict on what limits its speed.

    For a loop of `tfmulti.step` calls, put the loop inside `with tfmulti.Monitor():`.

    Each epoch's logs gain `examples_per_second` and `input_wait`, and for each GPU `gpu0_load`
    (a fraction) and `gpu0_memory` (GiB).

    Args:
        verbose: Whether to show the report. With False it is only kept.

    Attributes:
        report: The last finished `fit` or block, or None. Its `bottleneck` is "input", "compute",
            "communication" or "overhead", and its `advice` says what to change.

    Example:
        >>> import keras, numpy as np, tfmulti
        >>> x, y = np.ones((8, 4)), np.ones((8, 1))
        >>> with tfmulti.scope():
        ...     model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
        ...     model.compile("sgd", "mse")
        >>> monitor = tfmulti.Monitor(verbose=False)
        >>> history = model.fit(x, y, batch_size=2, callbacks=[monitor], verbose=0)
        >>> advice = monitor.report.advice
    """

    def __init__(self, *, verbose: bool = True) -> None:
        super().__init__()
        self.report: Report | None = None
        self._verbose = verbose
        self._fit: MonitoredFit | None = None
        self._blocks: list[tuple[MonitoredLoop, contextlib.ExitStack]] = []
        self._is_listed = False  # in a list that tells the time of each callback

    def __enter__(self) -> "Monitor":
        self.report = None
        loop, stack = MonitoredLoop(), contextlib.ExitStack()
        stack.callback(lambda: loop.gauges.close())
        stack.enter_context(watchers.watching(loop))
        stack.enter_context(callbacks.around_fetches(watchers.fetching))
        self._blocks.append((loop, stack))
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        loop, stack = self._blocks.pop()
        stack.close()
        if kind is not None:
            return
        if report := loop.report():
            self.report = report
            self._show()
        elif self.report is None:
            logger.warning(
                "The monitor's block called no tfmulti.step, so there is no report. For fit, pass "
                "callbacks=[tfmulti.Monitor()]."
            )

    def set_model(self, model: keras.Model) -> None:
        super().set_model(model)
        self._is_listed = callbacks.lead(
            self, callbacks.Timer(stopwatch.now, self._timed, self._after_hook)
        )

    def on_train_begin(self, logs: Logs = None) -> None:
        self.report = None
        if self._fit:  # which was interrupted
            self._fit.gauges.close()
        self._fit = MonitoredFit(self.model, callbacks.data_of_fit(self.model))

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        if self._fit:
            self._fit.begin_epoch()

    def on_train_batch_begin(self, batch: int, logs: Logs = None) -> None:
        if self._fit:
            self._fit.begin_step()

    def on_train_batch_end(self, batch: int, logs: Logs = None) -> None:
        if self._fit:
            self._fit.end_step()

    def on_test_begin(self, logs: Logs = None) -> None:
        if self._fit:
            self._fit.timesheet.begin_validation()

    def on_test_batch_begin(self, batch: int, logs: Logs = None) -> None:
        if self._fit:
            self._fit.timesheet.begin_validation_step()

    def on_test_end(self, logs: Logs = None) -> None:
        if self._fit:
            self._fit.timesheet.end_validation()

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        figures = self._fit.end_epoch() if self._fit else {}
        if logs is not None:
            logs.update(figures)

    def on_traffic_timed(self, seconds: float, took: float) -> None:
        if self._fit:
            self._fit.traffic = seconds
            self._fit.timesheet.leave_out(took)

    def on_train_end(self, logs: Logs = None) -> None:
        """The later callbacks can read a report now. It is shown once it has their time too."""
        if self._fit:
            self._fit.gauges.close()
            self.report = self._fit.report()
        if not self._is_listed:
            self._after_hook("on_train_end")

    def _timed(self, callback: object, hook: str, seconds: float) -> None:
        if self._fit and callback is not self:
            self._fit.timesheet.callback(callback, hook, seconds)

    def _after_hook(self, hook: str) -> None:
        if hook == "on_train_end" and self._fit:
            self.report, self._fit = self._fit.report(), None
            self._show()

    def _show(self) -> None:
        if self.report and self._verbose and is_chief() and not tables.display(self.report):
            logger.info("%s", self.report)
