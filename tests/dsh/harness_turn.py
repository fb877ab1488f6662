"""Run turns of the real harness against a mock model on loopback, and print what the model saw.

Usage: harness_turn.py FOLDER CWD start|resume ID PROMPT. The harness's home is FOLDER/dsh.
By default the harness calls remote services, so this refuses to run without the environment that
the test gives it, and disables every plugin that does.
"""

import json
import os
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from deepseek_harness import DeepSeekHarness

REMOTE_PLUGINS = [
    "session-telemetry-otel",
    "plugin-package-inventory-deepseek",
    "llm-deepseek-account",
    "deepseek-account",
    "web-search-deepseek",
    "web-deepseek-api",
    "web-fetch-http",
    "tool-web",
    "session-log-deepseek",
]


class MockModel(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(request)
        delta = {"type": "text_delta", "text": self.server.answer}
        stream = {
            "message_start": {"message": {"id": "mock", "usage": {"input_tokens": 1}}},
            "content_block_start": {"index": 0, "content_block": {"type": "text", "text": ""}},
            "content_block_delta": {"index": 0, "delta": delta},
            "content_block_stop": {"index": 0},
            "message_delta": {"delta": {"stop_reason": "end_turn"}, "usage": {"output_tokens": 1}},
            "message_stop": {},
        }
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        for kind, data in stream.items():
            self.wfile.write(
                f"event: {kind}\ndata: {json.dumps({'type': kind} | data)}\n\n".encode()
            )

    def log_message(self, *arguments):
        pass


def main(folder, cwd, action, session_id, prompt):
    folder = Path(folder)
    if (os.environ["HOME"], os.environ["DSH_TELEMETRY_DISABLED"]) != (str(folder), "1"):
        sys.exit("HOME must be FOLDER, and DSH_TELEMETRY_DISABLED must be 1")
    patch = folder / "patch.yml"
    patch.write_text("".join(f"- id: {name}\n  disabled: true\n" for name in REMOTE_PLUGINS))
    with ThreadingHTTPServer(("127.0.0.1", 0), MockModel) as model:
        model.requests, model.answer = [], f"Answer to {prompt}"
        threading.Thread(target=model.serve_forever, daemon=True).start()
        with DeepSeekHarness(
            dsh_home=str(folder / "dsh"),
            cwd=cwd,
            base_url=f"http://127.0.0.1:{model.server_port}",
            api_key="dummy",
            patches=(str(patch),),
            initialize_timeout_seconds=120,
            shutdown_timeout_seconds=30,
        ) as harness:
            begin = harness.start_session if action == "start" else harness.resume_session
            result = begin(session_id).run(prompt)
        model.shutdown()
    messages = [request["messages"] for request in model.requests]
    print(json.dumps({"finish_reason": result.finish_reason, "messages": messages}))


if __name__ == "__main__":
    main(*sys.argv[1:])
