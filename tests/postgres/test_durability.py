import asyncio

import pytest

from sessionwal import SessionAlreadyOwnedError, SessionPersistence, new_header
from tests.postgres.helpers import events, make, read


async def test_each_change_survives_a_crash_of_a_server_that_commits_lazily(careless_server):
    def crash():
        careless_server.stop()
        careless_server.start()

    url = careless_server.url()
    async with SessionPersistence(url) as store, SessionPersistence(url) as other:
        log = await store.create(new_header("s"))
        await log.append(events(0, 2))
        await log.flush()
        crash()
        assert await read(other, "s") == events(0, 2)
        with pytest.raises(SessionAlreadyOwnedError):
            await other.open("s", "write")

        await store.fork("s", new_header("child"))
        crash()
        assert await read(other, "child") == events(0, 2)

        await log.close()
        assert await store.delete("s")
        crash()
        assert await other.stat("s") is None


@pytest.mark.parametrize(
    ("default", "used"),
    [("off", "on"), ("local", "on"), ("remote_write", "on"), ("remote_apply", "remote_apply")],
)
async def test_a_weak_default_is_raised_and_a_stronger_one_kept(
    store, sql, postgres_url, default, used
):
    await make(store, "first")
    sql("""
        CREATE TABLE seen (setting text);
        CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
            INSERT INTO seen VALUES (current_setting('synchronous_commit'));
            RETURN NULL;
        END $$;
        CREATE CONSTRAINT TRIGGER at_commit AFTER INSERT OR UPDATE OR DELETE
        ON sessionwal_sessions INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION note()
    """)
    async with SessionPersistence(f"{postgres_url}%20-csynchronous_commit%3D{default}") as lazy:
        await make(lazy, "s")
        await lazy.delete("s")
    assert sql("SELECT DISTINCT setting FROM seen") == [(used,)]


async def test_flushes_that_wait_together_share_a_transaction(store, sql):
    logs = await asyncio.gather(*(store.create(new_header()) for _ in range(200)))
    for log in logs:
        await log.append(events(0))
    await store.flush()
    [(rows, commits)] = sql("SELECT count(*), count(DISTINCT xmin::text) FROM sessionwal_events")
    assert rows == 200
    assert commits == store.stats()["syncs"] < 50
