"""How the ranks find each other before they are a group, and what to tell the user if they do not."""

import json
import os
import socket
import time
import uuid
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from kairkit.core.errors import InputError, RunError, some

_ARRIVAL_SECONDS = 300
_NAME_THE_INTERFACE = (
    "On each machine, set GLOO_SOCKET_IFNAME to the network interface that reaches the others, such as eth0."
)


def meet(rank: int, size: int, timeout: timedelta | None) -> dict[str, Any]:
    """Wait for all ranks at MASTER_ADDR. Gives the arguments with which torch makes them a group."""
    patience = timeout or timedelta(seconds=_ARRIVAL_SECONDS)
    try:
        store, rank, size = next(dist.rendezvous("env://", rank, size, timeout=patience))
        store = dist.PrefixStore(_roll_call(store, rank, size, patience), store)
        _refuse_loopback(store, rank, size)
    except InputError:
        raise
    except ValueError as error:
        raise InputError(f"The launcher's variables are incomplete or wrong. {error}") from None
    except (RuntimeError, TimeoutError) as error:
        place = f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}"
        advice = (
            f"The processes of this run did not all meet at {place}. Start the same command for each, within "
            f"{patience.total_seconds():.0f} seconds. MASTER_ADDR must be the machine of rank 0, as the others reach "
            "it, and MASTER_PORT a free port there."
        )
        raise _failure(advice, error) from error
    store.set_timeout(timeout or dist.default_pg_timeout)  # NCCL reads it at the first step, which may be far off
    return {"store": store, "rank": rank, "world_size": size}


def _roll_call(store: "dist.Store", rank: int, size: int, patience: timedelta) -> str:
    """A new name for this meeting, known to all who have come.

    torchrun keeps its store when it restarts workers, so under the usual keys they would read the addresses of the
    dead. Nor will its count of restarts do for a name: that begins anew in a restarted agent.
    """
    name = uuid.uuid4().hex
    if rank > 0:
        store.set(f"caller/{rank}", name)
        meeting = store.get(name).decode()
        store.set(f"{meeting}/present/{rank}", "yes")
        return meeting
    missing, deadline = list(range(1, size)), time.monotonic() + patience.total_seconds()
    while missing := [other for other in missing if not store.check([f"{name}/present/{other}"])]:
        if time.monotonic() > deadline:
            raise TimeoutError(f"Missing ranks: {some(missing)}")
        for other in missing:
            if store.check([f"caller/{other}"]):
                store.set(store.get(f"caller/{other}").decode(), name)
        time.sleep(0.02)
    return name


def _refuse_loopback(store: "dist.Store", rank: int, size: int) -> None:
    """Left to gloo, one side of such a pair would fail, and the other wait for hours."""
    store.set(f"machine/{rank}", json.dumps([socket.gethostname(), _gloo_listens_on_loopback()]))
    machines = dict(map(json.loads, store.multi_get([f"machine/{other}" for other in range(size)])))
    if len(machines) > 1 and (hidden := [name for name, on_loopback in machines.items() if on_loopback]):
        store.set(f"told/{rank}", "yes")
        if rank == 0:  # the store may end with this process
            store.wait([f"told/{other}" for other in range(size)])
        raise InputError(
            f"The other machines cannot reach {some(hidden)}, whose own name resolves to loopback there, or to "
            f"nothing. {_NAME_THE_INTERFACE}"
        )


def _gloo_listens_on_loopback() -> bool:
    """Unless told an interface, it takes the address of the machine's name, and failing that loopback."""
    if os.environ.get("GLOO_SOCKET_IFNAME"):
        return False
    try:
        address = str(socket.getaddrinfo(socket.gethostname(), None, type=socket.SOCK_STREAM)[0][4][0])
    except OSError:
        return True
    return address == "::1" or address.startswith("127.")


def not_connected(error: Exception) -> RunError:
    return _failure(f"The processes of this run cannot connect. {_NAME_THE_INTERFACE}", error)


def _failure(advice: str, error: Exception) -> RunError:
    first_line = str(error).partition("\n")[0]
    return RunError(f"{advice}\n({first_line})")
