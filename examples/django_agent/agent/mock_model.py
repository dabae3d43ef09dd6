"""Stands in for a language model, on loopback: python -m agent.mock_model

It streams its replies as OpenAI's chat completions do.
"""

import json
import re
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def reply_to(messages: list[dict]) -> tuple[str, int | None]:
    """The text, and the order to refund."""
    if messages[-1]["role"] == "tool":
        return f"Thank you for waiting. {messages[-1]['content']}", None
    asked = [each["content"].lower() for each in messages if each["role"] == "user"]
    if not any("refund" in question for question in asked[-2:]):
        return "I can help with refunds. Tell me what went wrong, and ask for one.", None
    if number := re.search(r"\b\d{1,9}\b", asked[-1]):
        text = f"I am sorry about order {number[0]}. I will ask a colleague to approve a refund."
        return text, int(number[0])
    return "What is the number of the order?", None


def event(delta: dict, finish: str | None = None) -> bytes:
    choices = [{"index": 0, "delta": delta, "finish_reason": finish}]
    return f"data: {json.dumps({'id': '1', 'model': 'mock', 'choices': choices})}\n\n".encode()


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        text, order = reply_to(request["messages"])
        call = {"name": "ask_for_refund", "arguments": json.dumps({"order_id": order})}
        calls = [] if order is None else [{"index": 0, "id": "call", "function": call}]
        tokens = [event({"content": token}) for token in re.findall(r"\S+ ?", text)]
        end = event({"tool_calls": calls}, "tool_calls" if calls else "stop")
        self.send_response(200)
        self.send_header("Content-Length", sum(map(len, [*tokens, end])))  # so a hang-up shows
        self.end_headers()
        with suppress(ConnectionError):  # the worker has gone
            for token in tokens:
                self.server.think()
                self.wfile.write(token)
            self.wfile.write(end)

    def log_request(self, *details):
        pass


class MockModel(ThreadingHTTPServer):
    """It calls `think` before each token."""

    def __init__(self, port=8001, think=lambda: time.sleep(0.2)):
        super().__init__(("127.0.0.1", port), Handler)
        self.think = think


if __name__ == "__main__":
    with suppress(KeyboardInterrupt):
        MockModel().serve_forever()
