"""Serves the report, and no other file, on 127.0.0.1 for as long as the UI runs."""

import os
import socket
import subprocess
import sys
import threading
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

REPORT_URL = "HPC_REPORT_URL"
_HOST = "127.0.0.1"


def serve_beside(page: Path, port: int) -> str:
    """Starts a server that ends with this process, even if that replaces itself or is killed."""
    try:
        listener = socket.create_server((_HOST, port))
    except (OSError, OverflowError):
        listener = socket.create_server((_HOST, 0))
    reading_end, lifeline = os.pipe()
    os.set_inheritable(lifeline, True)
    with listener:
        command = [sys.executable, "-m", __name__, str(page), str(listener.fileno())]
        subprocess.Popen(
            command, stdin=reading_end, pass_fds=[listener.fileno()], start_new_session=True
        )
        return f"http://{_HOST}:{listener.getsockname()[1]}/"


def report_server(page: Path, listener: socket.socket) -> ThreadingHTTPServer:
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            # Under another name, a web site that points itself at 127.0.0.1 could read the page.
            if urlsplit(f"//{self.headers['Host']}").hostname not in (_HOST, "localhost"):
                self.send_error(HTTPStatus.FORBIDDEN, f"Open this as {_HOST} or localhost")
            elif self.path != "/" or not page.exists():
                self.send_error(HTTPStatus.NOT_FOUND, "Materialise `report`, and open /")
            else:
                self.send_response(HTTPStatus.OK)
                self.send_header("Content-Type", "text/html; charset=utf-8")
                self.send_header("Cache-Control", "no-store")
                self.end_headers()
                self.wfile.write(page.read_bytes())

        def log_message(self, *_: object) -> None:
            pass

    server = ThreadingHTTPServer(listener.getsockname(), Handler, bind_and_activate=False)
    server.socket.close()
    server.socket = listener
    return server


if __name__ == "__main__":
    inherited = socket.socket(fileno=int(sys.argv[2]))
    serving = report_server(Path(sys.argv[1]), inherited).serve_forever
    threading.Thread(target=serving, daemon=True).start()
    sys.stdin.read()
