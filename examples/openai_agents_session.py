"""An OpenAI Agents chat that remembers. Run it twice: `python openai_agents_session.py [FOLDER]`.

The model is scripted, so there is no API key and no network.
"""

import asyncio
import sys

from agents import Agent, Runner, set_tracing_disabled
from agents.testing import ScriptedModel, assistant_message

import sessionwal
from sessionwal.integrations.openai_agents import Session


async def main(folder: str) -> None:
    set_tracing_disabled(True)
    model = ScriptedModel([[assistant_message("Hello to you")]])
    agent = Agent(name="Assistant", model=model)

    async with sessionwal.SessionPersistence(folder) as store:
        result = await Runner.run(agent, "Hello", session=Session("chat-1", store))

    print(f"Items sent to the model: {len(model.calls[0].input)}")
    print(f"Its answer: {result.final_output}")


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1] if len(sys.argv) > 1 else "sessions"))
