import inspect
from functools import partial

import pytest

import sessionwal
from sessionwal import sync
from sessionwal.testing import CASES
from tests.sync import shim

# These cancel a task, which does not reach a blocked thread.
ONLY_FOR_COROUTINES = (
    "cancellation.",
    "read.follow_gives",
    "read.follow_outlasts",
    "processes.follow",
    "store.survives_a_loop_that_ends",
)


@pytest.mark.parametrize(
    "case", [case for case in CASES if not case.name.startswith(ONLY_FOR_COROUTINES)], ids=str
)
async def test_contract(case, root):
    await case(partial(shim.store, root))


@pytest.mark.parametrize("name", ["SessionPersistence", "SessionHandle"])
def test_every_method_has_a_twin_with_the_same_parameters(name):
    def surface(kind):
        members = {key: value for key, value in vars(kind).items() if not key.startswith("_")}
        if name == "SessionPersistence":
            members["__init__"] = kind.__init__
        return {
            key: list(inspect.signature(getattr(value, "fget", value)).parameters.values())
            for key, value in members.items()
        }

    assert surface(getattr(sync, name)) == surface(getattr(sessionwal, name))
