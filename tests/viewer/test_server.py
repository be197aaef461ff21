"""Who can reach the viewer, and how its command starts, fails and ends."""

import asyncio
import re
import signal
import socket
import stat
import sys
import webbrowser
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
import psutil
import pytest
from tornado.httpclient import HTTPClientError
from tornado.websocket import websocket_connect

from lightning_tap import ConfigError, open_run
from lightning_tap.cli import main
from tests.support.checks import start_python
from tests.support.handmade import write_run


@pytest.fixture
def run(path):
    write_run(path, [{"x": [np.ones((2, 3))]}])
    return open_run(path)


def get(url, path):
    connection = HTTPConnection(urlsplit(url).netloc, timeout=60)
    try:
        connection.request("GET", path)
        response = connection.getresponse()
        return response.status, response.read().decode()
    finally:
        connection.close()


async def first_message(url, session):
    connection = await websocket_connect(url, subprotocols=["bokeh", session])
    message = await connection.read_message()
    connection.close()
    return message


def test_only_loopback_and_the_token_are_answered(run, monkeypatch):
    monkeypatch.setenv("BOKEH_RESOURCES", "cdn")
    with run.view() as viewer, run.view() as other:
        url = urlsplit(viewer.url)
        sockets = psutil.Process().net_connections()
        assert {each.laddr.ip for each in sockets if each.laddr.port == url.port} == {"127.0.0.1"}
        status, page = get(viewer.url, url.path)
        assert status == 200
        scripts = re.findall(r'src="([^"]*)"', page)
        assert scripts and all(script.startswith(url.path) for script in scripts)
        session = re.search(r'"token":\s*"([^"]*)"', page)[1]
        assert "ACK" in asyncio.run(first_message(f"ws://{url.netloc}{url.path}ws", session))

        for wrong in ("/", urlsplit(other.url).path, url.path[:-2] + "/"):
            for rest in ("", "metadata", "autoload.js", "static/js/bokeh.min.js"):
                status, text = get(viewer.url, wrong + rest)
                assert status == 403 and url.path not in text
            with pytest.raises(HTTPClientError, match="403"):
                asyncio.run(first_message(f"ws://{url.netloc}{wrong}ws", session))
        assert f'<iframe src="{viewer.url}"' in viewer._repr_html_()
    run.view(url.port).close()  # the port is free again


def test_the_browser_gets_a_private_file_and_not_the_token(run, monkeypatch):
    opened = []
    monkeypatch.setattr(webbrowser, "open", opened.append)
    with run.view() as viewer:
        viewer.open_browser()
        file = Path(urlsplit(opened[0]).path)
        assert viewer.url in file.read_text()
        assert stat.S_IMODE(file.stat().st_mode) == 0o600
    assert not file.exists()


def test_errors_name_the_cause_and_the_fix(run, capsys, monkeypatch):
    def error_of(*arguments):
        assert main(["view", "--no-browser", *map(str, arguments)]) == 1
        return capsys.readouterr().err

    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert re.search(
            f"port {port} .*in use.*choose another", error_of(run.path, "--port", port)
        )
    assert "There is no run at" in error_of("missing.zarr")
    with pytest.raises(ConfigError, match="port=70000: write a number"):
        run.view(70000)
    monkeypatch.setitem(sys.modules, "bokeh", None)
    assert "pip install '.[view]'" in error_of(run.path)


@pytest.mark.slow
def test_the_command_prints_its_url_needs_no_torch_and_ends_on_ctrl_c(run):
    code = """
        import sys
        sys.modules.update(torch=None, lightning=None)
        from lightning_tap.cli import main
        sys.exit(main(["view", sys.argv[1], "--no-browser"]))
    """
    with start_python(code, run.path, fresh=True) as process:
        try:
            url = process.stdout.readline().strip()
            assert get(url, urlsplit(url).path)[0] == 200
            process.send_signal(signal.SIGINT)
            _, errors = process.communicate(timeout=60)
        finally:
            process.kill()
    assert process.returncode == 0 and "Traceback" not in errors
