"""The public conformance suite, on each way of writing files."""

from functools import partial

import pytest

from sessionwal import SessionPersistence
from sessionwal.testing import CASES


@pytest.mark.parametrize("case", CASES, ids=str)
async def test_contract(case, root, options):
    await case(partial(SessionPersistence, root, **options))
