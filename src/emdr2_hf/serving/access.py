"""Who may use a server: its key, and the names that it answers to without one."""

import ipaddress
import os
import socket
from collections.abc import Iterable
from dataclasses import dataclass
from urllib.parse import urlsplit

from emdr2_hf.errors import InputError

KEY_VARIABLE = "EMDR2_API_KEY"


@dataclass(frozen=True)
class Access:
    key: str | None
    on_loopback: bool
    names: frozenset[str]

    @classmethod
    def of(cls, host: str, allowed_hosts: Iterable[str] = ()) -> "Access":
        """For a server that listens on `host`, with the key of the environment."""
        on_loopback = _is_loopback(host)
        names = ["localhost", host, *([allowed_hosts] if isinstance(allowed_hosts, str) else allowed_hosts)]
        if not on_loopback:
            names.append(socket.gethostname())
        key = os.environ.get(KEY_VARIABLE, "").strip() or None
        return cls(key, on_loopback, frozenset(filter(None, map(_name_in, names))))

    @property
    def is_open_to_the_network(self) -> bool:
        return not (self.key or self.on_loopback)

    def answers_to(self, host_header: str) -> bool:
        """A foreign site can point a name of its own at this server, and so read it. It cannot do that to a number."""
        name = _name_in(host_header)
        try:
            return ipaddress.ip_address(name).is_loopback or not self.on_loopback
        except ValueError:
            return name in self.names


def _name_in(host_and_port: str) -> str:
    try:
        parts = urlsplit(f"//{host_and_port}")
    except ValueError:
        return ""
    is_bare = parts.netloc == host_and_port and "@" not in host_and_port
    return (parts.hostname or "").removesuffix(".") if is_bare else ""


def _is_loopback(host: str) -> bool:
    try:
        found = socket.getaddrinfo(host.strip("[]") or None, 0, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
    except (OSError, UnicodeError) as error:
        raise InputError(f"Cannot find the address of the host {host!r}: {error}") from None
    return all(ipaddress.ip_address(address[0]).is_loopback for *_, address in found)
