"""Real SMTP and HTTP servers on loopback, which keep what they are sent."""

import email
import email.policy
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from aiosmtpd.controller import Controller

from tests.warehouse_fixtures import free_port


class _Handler(BaseHTTPRequestHandler):
    def answer(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.server.status == 200:
            self.server.received.append(json.loads(body) if body else self.path)
        self.send_response(self.server.status)
        self.end_headers()

    do_GET = do_POST = answer

    def log_message(self, *arguments):
        pass


@pytest.fixture
def webhook():
    server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
    server.status, server.received = 200, []
    server.address = f"127.0.0.1:{server.server_port}"
    threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


@pytest.fixture
def mailbox():
    class Inbox(list):
        async def handle_DATA(self, server, session, envelope):
            self.append(email.message_from_bytes(envelope.content, policy=email.policy.default))
            return "250 OK"

    inbox = Inbox()
    controller = Controller(
        inbox, hostname="127.0.0.1", port=free_port(), server_hostname="test", ready_timeout=60
    )
    controller.start()
    inbox.url = (
        f"mailto://127.0.0.1:{controller.port}?smtp=127.0.0.1&from=gpubench@example.com&to=owner@example.com"
    )
    yield inbox
    controller.stop()
