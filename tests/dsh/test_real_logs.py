"""Logs that the harness wrote."""

import pytest
import zstandard

from sessionwal import dsh
from tests.cli.helpers import call, contents, files_of, succeed
from tests.dsh.logs import logical, read_log, text_of
from tests.support.machine import harness_logs

ROOTS = {
    "v0-plain": 2,
    "v3-zstd": 2,
    "v4-compaction": 1,
    "v4-killed-plain": 1,
    "v4-long-zstd": 1,
    "v4-zstd": 8,
}


def logs_under(folder):
    return {path.relative_to(folder): path for path in folder.rglob("session*.jsonl*")}


@pytest.mark.parametrize("name", ROOTS)
def test_every_log_imports_and_exports_to_the_same_place_and_content(root, tmp_path, name):
    source, dest = harness_logs() / name, tmp_path / "exported"
    before = files_of(source)
    assert (
        list(succeed("import", root, source, "--json").statuses.values())
        == ["imported"] * ROOTS[name]
    )
    compression = "none" if "plain" in name else "zstd"
    succeed("export", root, dest, "--format", "dsh", "--compression", compression)
    stored, exported = contents(root), logs_under(dest)
    assert exported.keys() == logs_under(source).keys()
    for place, path in logs_under(source).items():
        (header, *rows), (new_header, *new_rows) = read_log(path), read_log(exported[place])
        assert list(new_header.items()) == list(header.items())
        assert list(logical(new_rows)) == list(logical(rows)) == stored[header["id"]].events
        if header["version"] > 1:
            assert text_of(exported[place]) == text_of(path).replace("\u2028", "\\u2028")
    again = succeed("import", root, source, dest, "--json")
    assert {record["status"] for record in again.records} == {"unchanged"}
    assert files_of(source) == before


@pytest.mark.parametrize(
    ("name", "counts"), [("v0-plain", [267]), ("v3-zstd", [26]), ("v4-zstd", [25])]
)
def test_the_inherited_count_is_derived(root, name, counts):
    succeed("import", root, harness_logs() / name)
    sessions = contents(root).values()
    assert [s.inherited for s in sessions if s.header["isSeeded"] or s.inherited] == counts


def test_the_reader_gives_a_batch_for_each_frame():
    [path] = dsh.find_logs(harness_logs() / "v4-long-zstd")
    data, line_counts = path.read_bytes(), []
    while data:
        decoder = zstandard.ZstdDecompressor().decompressobj()
        line_counts.append(decoder.decompress(data).count(b"\n"))
        data = decoder.unused_data
    with dsh.open_log(path) as log:
        assert [len(batch) for batch in log] == line_counts[1:]
        assert (log.header["id"], log.event_count, log.torn_at) == ("long", 1724, None)


def test_event_types_are_the_harnesss_and_cover_its_logs(root):
    assert set((harness_logs() / "event-types-v4.txt").read_text().split()) == dsh.EVENT_TYPES

    async def read_strictly(store):
        [path] = dsh.find_logs(harness_logs() / "v4-compaction")
        imported = await dsh.import_log(store, path)
        async with await store.open(imported.session_id, "read") as log:
            return len((await log.read()).events)

    assert call(root, read_strictly, known_event_types=dsh.EVENT_TYPES, session_version=4) == 75
