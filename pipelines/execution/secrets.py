"""Keeping access tokens out of messages and logs."""

import os
import re

_TOKEN = re.compile(r"\bhf_[A-Za-z0-9]{30,}|(?<=Bearer )[\w.~+/=-]{8,}|(?<=://)[^/\s:@]*:[^/\s@]+(?=@)")
_SHORTEST_TOKEN = 8


def redacted(text: str) -> str:
    for variable in ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"):
        token = os.environ.get(variable, "").strip()
        if len(token) >= _SHORTEST_TOKEN:
            text = text.replace(token, "[token]")
    return _TOKEN.sub("[token]", text)
