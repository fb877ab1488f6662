"""`python -m tests.integrations.killed_graph LOCATION BACKEND STAGE`: one stage of a graph's life.

Every node that runs prints its name.
"""

import asyncio
import operator
import os
import signal
import sys
import time
from typing import Annotated, TypedDict

from langgraph.graph import START, StateGraph
from langgraph.types import Command, interrupt

from sessionwal import SessionPersistence
from sessionwal.integrations.langgraph import CheckpointSaver

CONFIG = {"configurable": {"thread_id": "t"}}


class State(TypedDict):
    done: Annotated[list, operator.add]


def ran(name):
    print(name, flush=True)
    return {"done": [name]}


def build(saver, stage):
    def slow(state):
        if stage == "resume":
            # Dies in mid-step, once the task beside it has saved its writes.
            while not any(
                write[2] == ["quick"] for write in saver.get_tuple(CONFIG).pending_writes
            ):
                time.sleep(0.01)
            saver.put_writes(saver.get_tuple(CONFIG).config, [("barrier", 0)], "no task")
            os.kill(os.getpid(), signal.SIGKILL)
        return ran("slow")

    builder = StateGraph(State)
    builder.add_node("draft", lambda state: ran("draft"))
    builder.add_node("review", lambda state: ran(interrupt("approve?")))
    builder.add_node("quick", lambda state: ran("quick")).add_node(slow)
    for edge in (START, "draft"), ("draft", "review"), ("review", "quick"), ("review", "slow"):
        builder.add_edge(*edge)
    return builder.compile(saver)


def main(location, backend, stage):
    graph = build(CheckpointSaver(SessionPersistence(location, backend=backend)), stage)
    if stage == "start":
        graph.invoke({"done": []}, CONFIG)
        os.kill(os.getpid(), signal.SIGKILL)
    elif stage == "resume":
        graph.invoke(Command(resume="approved"), CONFIG, durability="sync")
    else:
        print(*asyncio.run(graph.ainvoke(None, CONFIG))["done"], sep=",")


if __name__ == "__main__":
    main(*sys.argv[1:])
