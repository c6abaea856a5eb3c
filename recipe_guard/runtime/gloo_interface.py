"""Which network interface gloo uses.

NCCL chooses among the interfaces. gloo tells the other ranks whatever address the machine's name resolves to, and
loopback if there is none, so on many clusters NCCL connects and gloo does not.
"""

import logging
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager

from recipe_guard.common.errors import RecipeError, first_line

log = logging.getLogger(__name__)

_SETTING = "GLOO_SOCKET_IFNAME"
_AVOIDED_BY_NCCL = "^lo,docker,virbr"


@contextmanager
def connecting_over_gloo() -> Iterator[None]:
    """Around the making of a gloo group: choose an interface where gloo's own cannot work, and explain a failure."""
    if not os.environ.get(_SETTING) and _spans_machines() and not _host_name_has_network_address():
        interfaces = _interfaces_of_nccl()
        if len(interfaces) == 1:
            os.environ[_SETTING] = interfaces[0]
            log.info(f"{socket.gethostname()} resolves to no network address, so gloo uses {interfaces[0]}.")
    try:
        yield
    except RuntimeError as error:
        if "gloo" not in str(error).lower():
            raise
        setting = repr(os.environ[_SETTING]) if _SETTING in os.environ else "not set"
        raise RecipeError(
            f"On {socket.gethostname()}, gloo could not connect the ranks: {first_line(error)}\n"
            f"{_SETTING} is {setting}. On every node, set it to the interface that reaches the other nodes. "
            f"This one has {', '.join(_interfaces())}."
        ) from None


def _spans_machines() -> bool:
    """As far as torchrun's variables tell."""
    world_size = os.environ.get("WORLD_SIZE")
    has_other_nodes = os.environ.get("LOCAL_WORLD_SIZE", world_size) != world_size
    return has_other_nodes and os.environ.get("MASTER_ADDR") not in ("localhost", "127.0.0.1", "::1")


def _host_name_has_network_address() -> bool:
    try:
        address = str(socket.getaddrinfo(socket.gethostname(), None)[0][4][0])
    except socket.gaierror:
        return False
    return not (address.startswith("127.") or address == "::1")


def _interfaces() -> list[str]:
    return [name for _, name in socket.if_nameindex()]


def _interfaces_of_nccl() -> list[str]:
    """NCCL_SOCKET_IFNAME lists prefixes. A leading ^ excludes them, and = makes them whole names."""
    rule = os.environ.get("NCCL_SOCKET_IFNAME") or _AVOIDED_BY_NCCL
    excludes, is_exact = rule.startswith("^"), rule.removeprefix("^").startswith("=")
    listed = tuple(rule.lstrip("^=").split(","))
    return [name for name in _interfaces() if (name in listed if is_exact else name.startswith(listed)) != excludes]
