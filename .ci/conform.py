"""Runs the conformance suite on an installed sessionwal, in the current folder."""

import platform
from functools import partial

from sessionwal import SessionPersistence, testing

if __name__ == "__main__":
    for backend in "native", "pure":
        print(f"Python {platform.python_version()}, {backend} backend", flush=True)
        testing.run(partial(SessionPersistence, backend, backend=backend))
