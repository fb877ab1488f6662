"""The ways of writing files, as options for `SessionPersistence`."""

from sessionwal import SessionPersistence
from tests.support.machine import require

FILE_BACKENDS = {
    "uring": {"backend": "native", "io": "uring"},
    "pwrite": {"backend": "native", "io": "pwrite"},
    "pure": {"backend": "pure"},
}
NATIVE_BACKENDS = ["uring", "pwrite"]


def options_for(name):
    """The options of one of `FILE_BACKENDS`, if this machine allows it."""
    try:
        SessionPersistence("unused", **FILE_BACKENDS[name])
    except OSError as error:
        require(False, str(error))
    return FILE_BACKENDS[name]
