"""Blocking calls that must not hold up the driver, or its exit."""

import threading
from collections.abc import Callable
from concurrent.futures import Future


def in_background[Result](function: Callable[[], Result]) -> Future[Result]:
    """Call `function` in a daemon thread; an executor's threads would be waited for after Ctrl-C."""
    future: Future[Result] = Future()

    def call() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=call, daemon=True).start()
    return future
