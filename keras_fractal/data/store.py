"""A list of byte strings that lives on disk, so that memory does not grow with the data."""

import array
import tempfile
import threading
import weakref


class Store:
    """Records in an unnamed file in the temporary folder, which the system frees even after a kill."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._ends = array.array("q", [0])
        self._lock = threading.Lock()
        weakref.finalize(self, self._file.close)

    def append(self, record: bytes) -> None:
        """Adds a record at the end."""
        with self._lock:
            self._file.seek(self._ends[-1])
            self._ends.append(self._ends[-1] + self._file.write(record))

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, index: int) -> bytes:
        return self.read(index, index + 1)

    def read(self, start: int, stop: int) -> bytes:
        """Some records in a row, joined."""
        with self._lock:
            self._file.seek(self._ends[start])
            return self._file.read(self._ends[stop] - self._ends[start])
