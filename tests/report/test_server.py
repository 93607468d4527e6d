import http.client
import socket
import subprocess
import sys
import threading
import time
from contextlib import closing
from urllib.parse import urlsplit

import pytest

from hpc_assets.report.server import report_server


def get(port, path="/", **headers):
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
        connection.request("GET", path, headers=headers)
        response = connection.getresponse()
        return response.status, response.read()


def test_it_serves_the_page_alone_and_only_under_local_names(tmp_path):
    (tmp_path / "other.txt").write_text("not the report")
    with report_server(tmp_path / "index.html", socket.create_server(("127.0.0.1", 0))) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        port = server.socket.getsockname()[1]
        assert get(port)[0] == 404
        (tmp_path / "index.html").write_text("report")
        assert get(port) == get(port, Host="localhost:9") == (200, b"report")
        assert get(port, "/other.txt")[0] == 404
        assert get(port, Host="elsewhere.example")[0] == 403
        server.shutdown()


def test_it_takes_a_free_port_and_ends_with_the_process_that_started_it(tmp_path):
    (page := tmp_path / "index.html").write_text("report")
    script = (
        "import sys; from hpc_assets.report.server import serve_beside; "
        "print(serve_beside(sys.argv[1], int(sys.argv[2])), flush=True); input()"
    )
    with socket.create_server(("127.0.0.1", 0)) as taken:
        command = [sys.executable, "-c", script, page, str(taken.getsockname()[1])]
        with subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        ) as ui:
            port = urlsplit(ui.stdout.readline()).port
            assert get(port) == (200, b"report")
            ui.kill()

    def ask_until_refused():
        for _ in range(600):
            get(port)
            time.sleep(0.1)

    with pytest.raises((ConnectionError, http.client.IncompleteRead)):
        ask_until_refused()
