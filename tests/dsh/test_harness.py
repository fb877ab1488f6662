"""The real DeepSeek Harness, with a mock model and none of its remote services."""

import importlib.util
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

from tests.cli.helpers import contents, succeed
from tests.support.machine import require

PATH = os.pathsep.join([os.defpath, "/usr/sbin", "/sbin"])


def loopback_only():
    """What to put before a command for a network with loopback alone, where that is allowed."""
    has_tools = all(shutil.which(tool, path=PATH) for tool in ("unshare", "ip"))
    require(has_tools, "needs unshare and ip: apt-get install util-linux iproute2")
    for options in ["--net"], ["--net", "--map-root-user"]:
        prefix = ["unshare", *options, "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
        probe = subprocess.run([*prefix, "true"], env={"PATH": PATH}, capture_output=True)
        if probe.returncode == 0:
            return prefix
    return []


def turn(prefix, folder, cwd, action, prompt):
    """The text of the messages that the model got for this turn."""
    (folder / "tmp").mkdir(parents=True, exist_ok=True)
    # Nothing is inherited: no key, proxy or endpoint of the person who runs the tests.
    env = {
        "PATH": PATH,
        "HOME": str(folder),
        "TMPDIR": str(folder / "tmp"),
        "DSH_TELEMETRY_DISABLED": "1",
    }
    script = Path(__file__).with_name("harness_turn.py")
    command = [*prefix, sys.executable, "-P", script, folder, cwd, action, "trip", prompt]
    done = subprocess.run(command, env=env, cwd=cwd, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    assert result["finish_reason"] == "completed"
    return json.dumps(max(result["messages"], key=len), ensure_ascii=False)


def test_the_harness_resumes_a_session_that_went_through_a_store(root, tmp_path):
    require(importlib.util.find_spec("deepseek_harness"), "needs deepseek-harness-sdk")
    prefix = loopback_only()
    first, second, cwd = tmp_path / "first", tmp_path / "second", tmp_path / "work 会"
    cwd.mkdir()
    question = "the first question\u2028🙂"
    turn(prefix, first, cwd, "start", question)

    assert succeed("import", root, first / "dsh/sessions", "--json").statuses == {
        "trip": "imported"
    }
    written = contents(root)["trip"].events
    assert succeed("export", root, second / "dsh/sessions", "--format", "dsh").err == ""

    seen = turn(prefix, second, cwd, "resume", "the second question")
    history = [question, f"Answer to {question}", "the second question"]
    assert sorted(history, key=seen.index) == history

    assert succeed("import", root, second / "dsh", "--json").statuses == {"trip": "extended"}
    resumed = contents(root)["trip"].events
    assert resumed[: len(written)] == written
    assert [event["data"]["turn"] for event in resumed if event["type"] == "turn/end"] == [1, 2]
