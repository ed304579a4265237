"""The link's process: Flower's SuperLink, with a gate in front that lets messages pass and nothing else.

A stock SuperLink lets whoever reaches its port register nodes and submit code. Here the nodes and the one run
are made before a port opens, Flower's Control API is served on none, and nothing is started that runs an app.

Its settings come as one line of JSON on standard input, and it ends when that input does, so it never
outlives its hub. It answers with one line of JSON.
"""

import json
import logging
import re
import socket
import sys
import threading
from collections import Counter
from collections.abc import Mapping
from typing import Any

from flwr.common.constant import HEARTBEAT_DEFAULT_INTERVAL, NOOP_ACCOUNT_NAME, NOOP_FLWR_AID
from flwr.supercore.constant import NOOP_FEDERATION_ID, TaskType
from flwr.superlink.cli.flower_superlink import SuperLinkLifespan, _parse_superlink_lifespan_config
from flwr.superlink.main import create_app

from fedsim.sites.link.connections import LimitedServer
from fedsim.sites.link.gate import Gate
from fedsim.sites.link.limits import Limits

_IDLE_LAYER = re.compile(r"\.Control\w+Middleware|\.FleetEventLogMiddleware")


class _ThinnedLog(logging.StreamHandler):
    """Writes the 1st, 10th, 100th and so on of each kind of entry, so that a flood cannot fill the disk."""

    def __init__(self) -> None:
        super().__init__()
        self._counts: Counter[Any] = Counter()

    def emit(self, record: logging.LogRecord) -> None:
        kind = (record.pathname, record.lineno, getattr(record, "kind", None))
        self._counts[kind] += 1
        record.count = self._counts[kind]
        if str(self._counts[kind]).rstrip("0") == "1":
            super().emit(record)


def _start_log() -> None:
    logging.getLogger("flwr").handlers.clear()  # Its entries then come here too, and only here.
    layout = "%(asctime)s %(levelname)s (no. %(count)d of its kind) %(message)s"
    handler = _ThinnedLog()
    handler.setLevel(logging.WARNING)
    logging.basicConfig(format=layout, handlers=[handler], force=True)


def _listening(host: str, port: int) -> socket.socket:
    family = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0][0]
    listener = socket.create_server((host, port), family=family)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or each reply waits 40 ms for an ACK
    return listener


def serve(settings: Mapping[str, Any]) -> None:
    """Start the SuperLink behind the gate, print its ports, and serve until standard input ends."""
    try:
        for_sites, for_hub = _listening(settings["host"], settings["port"]), _listening("127.0.0.1", 0)
    except OSError as error:
        print(json.dumps({"error": error.strerror}), flush=True)
        return
    files = {f"--ssl-{name}": settings[name] for name in ("ca-certfile", "certfile", "keyfile")}
    sys.argv[1:] = ["--enable-supernode-auth", "--isolation=process", *(f"{k}={v}" for k, v in files.items())]
    app = create_app(_parse_superlink_lifespan_config(), SuperLinkLifespan)
    # Each layer costs every request, and these serve only the Control API and an event log that is off.
    app.user_middleware = [layer for layer in app.user_middleware if not _IDLE_LAYER.search(repr(layer.cls))]
    state = app.state.linkstate_factory.state()
    nodes = [
        state.create_node(NOOP_FLWR_AID, NOOP_ACCOUNT_NAME, key.encode(), HEARTBEAT_DEFAULT_INTERVAL)
        for key in settings["keys"]
    ]
    run = state.create_run(None, None, None, {}, NOOP_FEDERATION_ID, None, NOOP_FLWR_AID, TaskType.SERVER_APP)
    [task] = state.get_tasks(run_ids=[run])
    token = state.claim_task(task.task_id)
    state.activate_task(task.task_id)

    _start_log()
    limits = Limits(**settings["limits"])
    gate = Gate(app, for_hub.getsockname(), token, settings["keys"], settings["cards"], limits)
    server, ended = LimitedServer(gate, settings["certfile"], settings["keyfile"], limits), threading.Event()

    def end_with_the_hub() -> None:
        sys.stdin.read()
        server.should_exit = True
        ended.set()

    def keep_the_run_alive() -> None:
        while not ended.wait(HEARTBEAT_DEFAULT_INTERVAL / 3):
            state.acknowledge_task_heartbeat(task.task_id)

    for work in (end_with_the_hub, keep_the_run_alive):
        threading.Thread(target=work, daemon=True).start()
    ports = {"site_port": for_sites.getsockname()[1], "hub_port": for_hub.getsockname()[1]}
    print(json.dumps({"nodes": nodes, "run": run, "token": token, **ports}), flush=True)
    server.run([for_sites, for_hub])


if __name__ == "__main__":
    serve(json.loads(sys.stdin.readline()))
