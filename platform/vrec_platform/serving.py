"""`vrec ui`: MLflow's pages for the runs here."""

import os
import socket
import subprocess
import sys
import time
import webbrowser

from vrec.errors import VrecError
from vrec_platform.locations import local_folder, tracking_uri
from vrec_platform.registry import Registry


def ui(port: int = 5000, *, browser: bool = True) -> None:
    """Serve MLflow on loopback until Ctrl-C. If tracking is on a server already, open that."""
    uri = tracking_uri()
    address = uri if uri.startswith("http") else f"http://127.0.0.1:{port}"
    if address == uri:
        _announce(address, browser)
        return
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except (OSError, OverflowError) as error:
        raise VrecError(f"--port: cannot listen on {port} ({error}). Choose another.") from None
    Registry(uri)  # creates the database, which the server's processes would race to do
    log = local_folder() / "ui.log"
    options = ["--backend-store-uri", uri, "--host", "127.0.0.1", "--port", str(port), "--workers", "1"]
    environment = {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false", **os.environ}
    print("Starting MLflow…", file=sys.stderr)
    with log.open("wb") as output:
        command = [sys.executable, "-m", "mlflow", "server", *options]
        server = subprocess.Popen(command, cwd=local_folder(), env=environment, stdout=output, stderr=output)
    try:
        while server.poll() is None and not _answers(port):
            time.sleep(0.25)
        if server.poll() is None:
            _announce(address, browser)
        if server.wait():
            raise VrecError(f"MLflow's server stopped. See {log}.")
    finally:
        server.terminate()


def _answers(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def _announce(address: str, browser: bool) -> None:
    print(f"MLflow is at {address}", file=sys.stderr)
    if browser:
        webbrowser.open(address)
