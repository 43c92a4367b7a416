"""Pre-signed upload URLs, for the files of runs and of artifacts."""

import base64
import hashlib
from collections.abc import Iterable
from email.message import Message
from typing import IO, Any

from standins.wandb.validation import Json, b64, need


class Uploads:
    def __init__(self, url: str) -> None:
        self.url = url
        # Each slot is one pre-signed URL, by the token in its path.
        self.slots: dict[str, Json] = {}

    def slot(self, into: dict[Any, Any], name: str | int, md5: str | None = None, keep: bool = False) -> Json:
        """Issues a URL. What arrives there is described in `into[name]`, or with `keep` is stored there whole."""
        headers = {"Content-Type": "application/octet-stream", **({"Content-MD5": md5} if md5 else {})}
        token = str(len(self.slots))
        self.slots[token] = {"into": into, "name": name, "md5": md5, "headers": headers, "keep": keep}
        return {
            "uploadUrl": f"{self.url}/_upload/{token}?signature=standin",
            "uploadHeaders": [f"{k}:{v}" for k, v in headers.items()],
        }

    def upload(self, token: str, headers: Message, body: Any) -> Json:
        need(token in self.slots, "unknown upload URL", 403)
        slot = self.slots[token]
        need("Authorization" not in headers, "the API key must not go to an upload URL")
        need("Content-Length" in headers, "an upload needs Content-Length", 411)
        for key, value in slot["headers"].items():
            need(headers.get(key) == value, f"upload header {key} must be {value!r}", 403)
        got = describe([body])
        need(slot["md5"] in (None, got["md5"]), f"{slot['name']}: content does not match its md5")
        slot["into"][slot["name"]] = body if slot["keep"] else got
        return {"ETag": f'"{base64.b64decode(got["md5"]).hex()}"'}


def describe(files: Iterable[IO[bytes]]) -> Json:
    """Returns the size and md5 of the files joined end to end, and their text if it is short."""
    md5, size, head = hashlib.md5(), 0, b""
    for file in files:
        file.seek(0)
        while block := file.read(1 << 20):
            md5.update(block)
            size, head = size + len(block), head or block
    text = {"text": head.decode(errors="replace")} if size == len(head) and b"\0" not in head else {}
    return {"size": size, "md5": b64(md5.digest()), **text}
