"""The model's client. To use a real model, change this file."""

import json
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from http.client import HTTPConnection

from django.conf import settings


@dataclass
class Reply:
    text: str
    refund: int | None  # the order that the model wants to refund


def complete(messages: list[dict], on_token: Callable[[str], None]) -> Reply:
    text = ""
    with closing(HTTPConnection(settings.MODEL_ADDRESS, timeout=60)) as http:
        http.request("POST", "/", json.dumps(messages).encode())
        for line in map(json.loads, http.getresponse()):
            if "token" not in line:
                return Reply(text, line["refund"])
            text += line["token"]
            on_token(line["token"])
    raise ConnectionError("the model stopped in the middle of its reply")
