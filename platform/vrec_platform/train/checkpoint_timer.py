"""When to write a checkpoint, so that checkpoints take at most 5% of a stage's time from the first one."""

import time
from collections.abc import Callable

_MAX_TIME_FRACTION = 0.05
_PROBE_BYTES = 32 * 2**20
_GATHER_BYTES_PER_SECOND = 1e9  # A probe does not include the transfer from GPUs and other ranks.


class CheckpointTimer:
    def __init__(
        self,
        min_interval_seconds: float,
        measure_write_seconds: Callable[[int], float],
        get_time: Callable[[], float] = time.monotonic,
    ) -> None:
        """`measure_write_seconds` times a write of the given byte count. An interval of 0 is always due."""
        self._min_interval_seconds, self._measure_write_seconds = min_interval_seconds, measure_write_seconds
        self._get_time, self._interval_start = get_time, get_time()
        self._seconds_per_byte: float | None = None

    def is_due(self, byte_count: int) -> bool:
        """Return whether enough time has passed to justify a checkpoint of `byte_count` bytes."""
        if not self._min_interval_seconds:
            return True
        elapsed_seconds = self._get_time() - self._interval_start
        if elapsed_seconds < self._min_interval_seconds:
            return False
        if self._seconds_per_byte is None:
            if byte_count <= _PROBE_BYTES:  # A probe would cost as much as the checkpoint.
                return True
            probe_seconds = self._measure_write_seconds(_PROBE_BYTES)
            self._seconds_per_byte = probe_seconds / _PROBE_BYTES + 1 / _GATHER_BYTES_PER_SECOND
        write_seconds = byte_count * self._seconds_per_byte
        return write_seconds <= _MAX_TIME_FRACTION * (elapsed_seconds + write_seconds)

    def record_write(self, byte_count: int, seconds: float) -> None:
        """Start a new interval after a checkpoint, whose throughput predicts that of the next."""
        self._seconds_per_byte, self._interval_start = seconds / byte_count, self._get_time()
