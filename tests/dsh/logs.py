"""Write and read logs as the harness does, with no help from `sessionwal.dsh`."""

import io
import json
from pathlib import Path

import zstandard

HEADER = {
    "type": "session",
    "version": 4,
    "id": "s",
    "createdAt": 1_700_000_000_000,
    "isSeeded": False,
    "delegationDepth": 0,
}


def lines(*rows):
    texts = (json.dumps(row, ensure_ascii=False, separators=(",", ":")) + "\n" for row in rows)
    return "".join(texts).encode(errors="backslashreplace")


def frame(data):
    return zstandard.ZstdCompressor(write_checksum=True, write_content_size=False).compress(data)


def header(**fields):
    """A field given as `None` is left out."""
    return {key: value for key, value in (HEADER | fields).items() if value is not None}


def write_log(path, *batches, **fields):
    """A frame for each batch if the name ends in .zstd."""
    parts = [lines(*batch) for batch in [[header(**fields)], *batches]]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(b"".join(map(frame, parts) if path.suffix == ".zstd" else parts))
    return path


def text_of(path):
    data = Path(path).read_bytes()
    if str(path).endswith(".zstd"):
        decompressor = zstandard.ZstdDecompressor()
        data = decompressor.stream_reader(io.BytesIO(data), read_across_frames=True).read()
    return data.decode()


def read_log(path):
    """Its rows, the header first."""
    return [json.loads(line) for line in text_of(path).split("\n")[:-1]]


def logical(rows):
    """The events that rows stand for."""
    for row in rows:
        if "seq0" in row:
            yield from _chunks(row)
        elif "sourceEventSeqs" in row:
            pairs = [one if isinstance(one, list) else [one, one] for one in row["sourceEventSeqs"]]
            yield row | {"sourceEventSeqs": [seq for a, b in pairs for seq in range(a, b + 1)]}
        else:
            yield row


def _chunks(row):
    data = row["data"]
    for index, member in enumerate(data.get("texts") or data["args"]):
        chunk = {"type": row["type"].replace("chunks", "delta"), "index": data["index"]}
        if "args" in data:
            chunk |= {key: data[key] for key in ("id", "name") if key in data}
        yield {
            "type": "assistant/chunk",
            "seq": row["seq0"] + index,
            "time": row["time0"] + sum(data["dt"][:index]),
            "data": {
                "turn": data["turn"],
                "step": data["step"],
                "chunk": chunk | {"argumentsDelta" if "args" in data else "text": member},
            },
        }
