"""Seeded events: short messages, and a coding agent's session in the shape of a harness log."""

import itertools
import random
import re
import uuid

import orjson

_VOCABULARY = """
the to a of and is in that it for we this with be not on as if so are by from or then but an will
can file test when each should which has before after only one no function value error call now
line into returns all first still because its more need change case check new same there used run
list name does than two code read fails input path without other would request result module data
instead every between second empty config default missing update might already order handler cache
string number user import method timeout server client index query table build branch commit output
field schema parser token buffer thread retry version package fixture assert exception response
argument variable directory database migration endpoint payload dependency interface constructor
validate convert replace remove rename compare inspect explain reproduce implement refactor deploy
probably exactly rather otherwise however although whether unless during against through within
invoice customer account balance shipment warehouse discount currency address payment receipt
negative optional duplicate previous expected invalid unknown temporary concurrent sorted nested
boundary overflow encoding permission signature timestamp threshold iterator callback template
looks seems means keeps breaks passes raises writes loads skips holds moves counts merges waits
quickly safely twice later earlier again here above below why how what where nothing something
"""
_WORDS = _VOCABULARY.split()
_NAMES = _WORDS[100:160:2]
_ZIPF = list(itertools.accumulate(1 / (rank + 3) for rank in range(len(_WORDS))))
_EPOCH_MS = 1_750_000_000_000
_STEPS = 299
_STEPS_PER_TURN = 19


class _Author(random.Random):
    def words(self, count):
        return self.choices(_WORDS, cum_weights=_ZIPF, k=count)

    def symbol(self):
        return "_".join(self.choices(_NAMES, k=self.randint(1, 2)))

    def uuid(self):
        return str(uuid.UUID(int=self.getrandbits(128), version=4))

    def size(self, median, spread, most):
        return min(int(median * self.lognormvariate(0, spread)), most)

    def sentence(self):
        words = self.words(self.randint(5, 16))
        words.insert(
            self.randint(1, 5), self.choice([f"`{self.symbol()}`", str(self.getrandbits(9))])
        )
        return " ".join(words).capitalize() + self.choice([". ", ". ", "? ", ".\n\n"])

    def code(self):
        a, b, c = self.symbol(), self.symbol(), self.symbol()
        return self.choice([
            "\n",
            f"def {a}({b}, {c}):\n",
            f"    {a} = {b}.get({c}, {self.getrandbits(11)})\n",
            f"    if {a} is None:\n",
            f'        raise ValueError("{" ".join(self.words(4))}")\n',
            f"    return {a}\n",
        ])  # fmt: skip

    def output(self):
        digest = self.randbytes(2).hex()
        return f"{digest} tests/test_{self.symbol()}.py:{self.getrandbits(9)} {self.sentence()}\n"

    def text(self, part, chars):
        text = ""
        while len(text) < chars:
            text += part()
        return text[:chars]


def messages(count=4096):
    """Different events of 1,024 bytes of JSON each, give or take the digits of the seq."""
    author, events = _Author(1), []
    for seq in range(count):
        data = {"id": author.uuid(), "role": author.choice(["user", "assistant"]), "text": ""}
        event = {"type": "message", "seq": seq, "time": _EPOCH_MS + 977 * seq, "data": data}
        room = 1024 - len(orjson.dumps(event))
        text = author.text(author.sentence, room)
        data["text"] = text[: room - text.count("\n")]
        events.append(event)
    return events


def agent_session():
    """The batches of about 300 steps: a model's streamed reply, its tool calls, their results."""
    author = _Author(2)
    batches = [batch for number in range(_STEPS) for batch in _step(author, number)]
    seqs = itertools.count()
    return [[_event(next(seqs), *parts) for parts in batch] for batch in batches]


def _event(seq, kind, data):
    return {"type": kind, "seq": seq, "time": _EPOCH_MS + 17 * seq, "data": data}


def _step(author, number):
    turn, step = divmod(number, _STEPS_PER_TURN)
    place = {"turn": turn + 1, "step": step + 1}
    calls = [_call(author) for _ in range(author.choices([1, 2, 3], [84, 9, 7])[0])]
    if step == 0:
        prompt = {"role": "user", "content": [{"type": "text", "text": author.sentence()}]}
        yield [("turn/start", {"turn": turn + 1}), ("user/message", prompt)]
    yield [("step/start", place)]
    first, *others = [("tool/call", place | call) for call in calls]
    yield [("assistant/message", place | _reply(author, calls)), first]
    if others:
        yield others
    results = [("tool/result", place | _result(author, call)) for call in calls]
    yield [*results, ("step/end", place)]


def _call(author):
    name = author.choices(["read", "bash", "write"], [52, 36, 12])[0]
    arguments = {"path": f"src/{author.symbol()}.py"}
    if name == "write":
        arguments["content"] = author.text(author.code, author.size(1700, 0.7, 9000))
    call_id = f"call_{author.randbytes(12).hex()}"
    return {"callId": call_id, "name": name, "arguments": orjson.dumps(arguments).decode()}


def _reply(author, calls):
    blocks = [
        {"type": "reasoning", "text": author.text(author.sentence, author.size(370, 0.9, 6000))},
        {"type": "text", "text": author.text(author.sentence, author.size(110, 0.7, 2000))},
        *({"type": "tool-call", **call} for call in calls),
    ]
    source = {"kind": "model", "provider": "example", "model": "example-large"}
    return {
        "message": {"role": "assistant", "content": blocks, "source": source, "id": author.uuid()},
        "usage": {"inputTokens": author.getrandbits(17), "outputTokens": author.getrandbits(9)},
        "stream": [part for pair in enumerate(blocks) for part in _streamed(author, *pair)],
    }


def _streamed(author, index, block):
    """A block as it arrived, token by token: the source of most of a log's small objects."""
    tokens = re.findall(
        r" ?[A-Za-z]+|\d+|[^A-Za-z\d]{1,2}", block.get("text") or block["arguments"]
    )
    time = _EPOCH_MS + author.getrandbits(16)
    gaps = author.choices([0, 1, 2], [80, 18, 2], k=len(tokens) - 1)
    start = {"type": "block-start", "index": index, "blockType": block["type"]}
    end = {"type": "block-end", "index": index, "block": block}
    yield {"type": "chunk", "time": time, "chunk": start}
    yield {"type": "chunks", "time0": time, "index": index, "dt": gaps, "texts": tokens}
    yield {"type": "chunk", "time": time + sum(gaps), "chunk": end}


def _result(author, call):
    text, meta = "Done.", {}
    if call["name"] == "read":
        source = author.text(author.code, author.size(4800, 0.8, 32_000))
        lines = list(enumerate(source.splitlines(), 1))
        text = "\n".join(f"{number}: {line}" for number, line in lines)
        meta = {"lines": [{"number": number, "text": line} for number, line in lines]}
    elif call["name"] == "bash":
        text = author.text(author.output, author.size(1000, 2.0, 50_000))
    message = {
        "role": "tool",
        "source": {"kind": "tool", "callId": call["callId"]},
        "content": [{"type": "text", "text": text}],
        "isError": False,
        "id": author.uuid(),
    }
    return {"message": message, "meta": meta}
