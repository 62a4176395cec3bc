"""Finds the address and the interface through which this machine reaches another."""

import socket
from collections.abc import Iterable
from contextlib import suppress
from ipaddress import ip_address

import psutil

from voxmake.utils.errors import UserError

LOOPBACK_ADDRESS = "127.0.0.1"
# Connecting a UDP socket only selects a route and sends nothing, so the port is arbitrary.
ROUTE_LOOKUP_PORT = 9


def find_source_address(host: str) -> str:
    """Return this machine's address on the route to `host`. Raises OSError if there is no route."""
    *fallbacks, last = socket.getaddrinfo(host, ROUTE_LOOKUP_PORT, type=socket.SOCK_DGRAM)
    for family, *_, destination in fallbacks:
        with suppress(OSError):
            return _look_up_route(family, destination)
    return _look_up_route(last[0], last[-1])


def find_reachable_address(hosts: Iterable[str]) -> str:
    """Return an address of this machine that `hosts`, which may include this machine, can reach.

    This machine's own name may resolve to loopback, as Debian's does to 127.0.1.1. The result is a loopback
    address only if all of `hosts` are this machine.
    """
    for host in hosts:
        try:
            address = find_source_address(host)
        except OSError as error:
            raise UserError(
                f"{socket.gethostname()} cannot reach the node {host}: {error}. "
                "Ask the administrator to check that node's NodeAddr, or set train.nodes to 1."
            ) from None
        if not ip_address(address).is_loopback:
            return address
    return LOOPBACK_ADDRESS


def find_interface(host: str) -> str:
    """Return the name of the network interface that has this machine's address on the route to `host`."""
    source_address = find_source_address(host)
    return next(
        name
        for name, addresses in psutil.net_if_addrs().items()
        if any(entry.address.partition("%")[0] == source_address for entry in addresses)
    )


def _look_up_route(family: socket.AddressFamily, destination: tuple[object, ...]) -> str:
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(destination)
        return probe.getsockname()[0]
