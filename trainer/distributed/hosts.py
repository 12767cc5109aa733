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
    """Make the gloo groups created in this context listen on the network interface that reaches the other hosts.

    By default gloo listens on the address that the hostname resolves to, which is loopback on Debian and Ubuntu. If the
    user has set GLOO_SOCKET_IFNAME, nothing is changed.
    """
    launched = {"MASTER_ADDR", "MASTER_PORT", "RANK", "WORLD_SIZE"} <= os.environ.keys()
    if not launched or os.environ["WORLD_SIZE"] == "1" or os.environ.get(INTERFACE_VARIABLE):
        yield
        return
    store, rank, size = next(dist.rendezvous("env://", timeout=timeout))
    own = _address_towards(os.environ["MASTER_ADDR"])
    store.set(f"longtail/address/{rank}", own)
    # MASTER_ADDR is this machine, so find the external address from the route to another rank's host instead.
    if _is_loopback(own):
        addresses = (store.get(f"longtail/address/{other}").decode() for other in range(size))
        own = _address_towards(next((address for address in addresses if not _is_loopback(address)), own))
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address.partition("%")[0] == own for entry in entries):
            os.environ[INTERFACE_VARIABLE] = name
    yield  # Rank 0 may be hosting `store`, so keep it alive until the process group has been created.


def _address_towards(host: str) -> str:
    """Return this machine's address on the route to `host`, trying each address that `host` resolves to."""
    for family, kind, _, _, address in socket.getaddrinfo(host, os.environ["MASTER_PORT"], type=socket.SOCK_DGRAM):
        try:
            with socket.socket(family, kind) as probe:
                probe.connect(address)  # connecting a UDP socket picks a route, but sends nothing
                return probe.getsockname()[0]
        except OSError:
            continue
    raise OSError(f"There is no route to {host}, another host of this run. Set {INTERFACE_VARIABLE}.")


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback
