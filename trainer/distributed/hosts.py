"""Choosing the network interface on which a run's processes reach each other through gloo."""

import ipaddress
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import psutil
import torch.distributed as dist

INTERFACE_VARIABLE = "GLOO_SOCKET_IFNAME"


@contextmanager
def reachable_interface(timeout: timedelta) -> Iterator[None]:
    """Gloo groups made in this block listen on the interface that leads to the other hosts.

    Left alone, gloo listens wherever the host's name resolves, and Debian and Ubuntu resolve it to loopback.
    An interface that the user has named is kept.
    """
    launched = {"MASTER_ADDR", "MASTER_PORT", "RANK", "WORLD_SIZE"} <= os.environ.keys()
    if not launched or os.environ["WORLD_SIZE"] == "1" or os.environ.get(INTERFACE_VARIABLE):
        yield
        return
    store, rank, size = next(dist.rendezvous("env://", timeout=timeout))
    own = _address_towards(os.environ["MASTER_ADDR"])
    store.set(f"longtail/address/{rank}", own)
    if _is_loopback(own):  # this is the first host, which learns its own address from the way to another
        addresses = (store.get(f"longtail/address/{other}").decode() for other in range(size))
        own = _address_towards(next((address for address in addresses if not _is_loopback(address)), own))
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address.partition("%")[0] == own for entry in entries):
            os.environ[INTERFACE_VARIABLE] = name
    yield  # rank 0 may be serving `store`, which must last until the process group shares it


def _address_towards(host: str) -> str:
    """This machine's address on the route to `host`, which may resolve to addresses that have no route."""
    for family, kind, _, _, address in socket.getaddrinfo(host, os.environ["MASTER_PORT"], type=socket.SOCK_DGRAM):
        try:
            with socket.socket(family, kind) as probe:
                probe.connect(address)  # a datagram socket sends nothing yet
                return probe.getsockname()[0]
        except OSError:
            continue
    raise OSError(f"There is no route to {host}, another host of this run. Set {INTERFACE_VARIABLE}.")


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback
