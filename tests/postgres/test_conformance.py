from functools import partial

import pytest

from sessionwal import SessionPersistence
from sessionwal.testing import CASES

LEASE_SECONDS = 4


@pytest.mark.parametrize("case", CASES, ids=str)
async def test_the_contract(case, postgres_url):
    url = f"{postgres_url}&sessionwal_lease={LEASE_SECONDS}"
    await case(partial(SessionPersistence, url), takeover_seconds=LEASE_SECONDS)
