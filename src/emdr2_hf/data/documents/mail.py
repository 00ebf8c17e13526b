"""E-mail messages."""

import email
import email.policy
from pathlib import Path
from typing import Any

from emdr2_hf._words import counted
from emdr2_hf.data import limits
from emdr2_hf.data.documents import writing
from emdr2_hf.data.documents.markup import text_markdown
from emdr2_hf.data.documents.pages import fragment_markdown
from emdr2_hf.data.text_files import declared_encoding, decoded, read_bytes
from emdr2_hf.errors import InputError, warn

_SIGNATURES = ("application/pgp-signature", "application/pkcs7-signature", "application/x-pkcs7-signature")


def read_eml(path: Path) -> str:
    """The subject is the title, and the sender and the date stand above the body."""
    message = email.message_from_bytes(read_bytes(path).removeprefix(b"\xef\xbb\xbf"), policy=email.policy.default)
    if not message.keys():
        raise InputError(f"{path} is damaged, or is no e-mail: it has no headers.")
    body, attachments = _read(message, str(path), 0)
    if attachments:
        warn(f"{path}: skipped {counted(len(attachments), 'attachment')}, such as {attachments[0]!r:.80}.")
    headers = [f"{name}: {message[name]}" for name in ("From", "Date") if message[name]]
    return writing.titled(str(message["Subject"] or ""), writing.fenced("\n".join(headers)) + body)


def _read(part: Any, place: str, depth: int) -> tuple[str, list[str]]:
    """A part as Markdown, and the names of its attachments."""
    if depth > limits.NESTING:
        raise limits.too_deep(place)
    kind = part.get_content_type()
    if kind.startswith("multipart/") and part.is_multipart():
        inner = [_read(child, place, depth + 1) for child in part.iter_parts()]
        bodies = [body for body, _ in inner if body.strip()]
        if kind == "multipart/alternative":
            bodies = bodies[-1:]  # the sender's best comes last
        return "\n\n".join(bodies), [name for _, names in inner for name in names]
    if kind in _SIGNATURES:
        return "", []
    if part.is_attachment() or kind not in ("text/plain", "text/html"):
        return "", [part.get_filename() or kind]
    data = part.get_payload(decode=True)
    if kind == "text/plain":
        return text_markdown(decoded(data, part.get_content_charset("utf-8"), place)), []
    encoding = part.get_content_charset() or declared_encoding(data) or "utf-8"
    return fragment_markdown(decoded(data, encoding, place), place), []
