"""The viewer's web server. It listens on loopback, and all its paths begin with a secret token."""

import asyncio
import secrets
import threading
import webbrowser
from contextlib import suppress
from html import escape
from tempfile import NamedTemporaryFile
from typing import IO, Any

from bokeh.resources import Resources
from bokeh.server.server import BaseServer
from bokeh.server.tornado import BokehTornado
from tornado.httpserver import HTTPServer
from tornado.ioloop import IOLoop
from tornado.netutil import bind_sockets
from tornado.web import RequestHandler

from lightning_tap.errors import ConfigError
from lightning_tap.read.reader import RunReader
from lightning_tap.viewer.following import Follower
from lightning_tap.viewer.page import Page

# Not "localhost", which may lead to ::1, where another user could listen on the same port.
_ADDRESS = "127.0.0.1"


class Viewer:
    """A viewer that is being served in the background. `Run.view` returns one.

    A notebook displays it as the page itself. It can also be used in a `with` block, which closes
    it at the end.

    Attributes:
        url: The page's address. Anyone on this machine who knows it can read the run.
    """

    def __init__(self, reader: RunReader, port: int) -> None:
        if isinstance(port, bool) or not isinstance(port, int) or not 0 <= port < 2**16:
            raise ConfigError(f"port={port!r}: write a number up to 65535, or 0 for any free port")
        try:
            (self._socket,) = bind_sockets(port, _ADDRESS)
        except OSError as error:
            raise ConfigError(
                f"the viewer can't listen on port {port} ({error.strerror}): choose another port, "
                "or leave it out for any free one"
            ) from None
        self._token = secrets.token_urlsafe(24)
        self.url = f"http://{_ADDRESS}:{self._socket.getsockname()[1]}/{self._token}/"
        self._follower = Follower(reader)
        self._redirect: IO[str] | None = None
        # The socket listens already, so a request that comes before the thread starts will wait.
        self._thread = threading.Thread(target=self._run, name="tap-view", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Stop serving, and free the port."""
        self._follower.closed.set()
        self._thread.join()
        if self._redirect:
            self._redirect.close()

    def wait(self) -> None:
        """Block until Ctrl-C is pressed, for a script that has nothing else to do."""
        with suppress(KeyboardInterrupt):
            self._follower.closed.wait()

    def open_browser(self) -> None:
        """Open the page in the default browser."""
        # Other users can read a browser's command line, so it gets a private file, not the token.
        if not self._redirect:
            self._redirect = NamedTemporaryFile("w", suffix=".html")  # noqa: SIM115
            self._redirect.write(f'<meta http-equiv="refresh" content="0; url={self.url}">')
            self._redirect.flush()
        webbrowser.open(f"file://{self._redirect.name}")

    def __enter__(self) -> "Viewer":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Viewer at {self.url}>"

    def _repr_html_(self) -> str:
        url = escape(self.url)
        return (
            f'<a href="{url}" target="_blank">Open the viewer in a new tab</a>'
            f'<iframe src="{url}" style="width: 100%; height: 800px; border: 0"></iframe>'
        )

    def _run(self) -> None:
        asyncio.run(self._serve())

    async def _serve(self) -> None:
        application = _Application(
            lambda document: Page(document, self._follower),
            prefix=self._token,
            extra_websocket_origins=["*"],  # a tunnel may change it, and the token guards the path
            default_handler_class=_Refusal,
            ico_path="none",
            log_function=lambda _: None,
            # A page that was closed stops reading soon, and a slow one has time to connect.
            check_unused_sessions_milliseconds=2000,
            unused_session_lifetime_milliseconds=10_000,
        )
        http = HTTPServer(application)
        http.add_sockets([self._socket])
        server = BaseServer(IOLoop.current(), application, http)
        server.start()
        while not self._follower.closed.is_set():
            await asyncio.sleep(0.1)
        server.stop()
        await http.close_all_connections()


class _Application(BokehTornado):
    def resources(self, absolute_url: Any = None) -> Resources:
        """Serve Bokeh's scripts from here, even if the environment names a CDN."""
        return Resources(
            "server", root_url=f"{self.prefix}/", components=["bokeh", "bokeh-widgets"]
        )


class _Refusal(RequestHandler):
    def prepare(self) -> None:
        self.set_status(403)
        self.finish("Open the whole URL that the viewer printed. Its path is a secret token.")
