"""A server on 127.0.0.1 whose replies a test scripts, for what no tiny model does on demand."""

import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from socketserver import TCPServer


def chat(content, finish_reason="stop", prompt_tokens=None, **message):
    choice = {
        "index": 0,
        "message": {"role": "assistant", "content": content} | message,
        "finish_reason": finish_reason,
    }
    body = {"id": "1", "object": "chat.completion", "created": 0, "model": "m", "choices": [choice]}
    if prompt_tokens is not None:
        body["usage"] = {"prompt_tokens": prompt_tokens}
    return 200, body


class Scripted(ThreadingHTTPServer):
    """`reply` gets a chat's prompt, and `complete` a completion's body. Both give a status, a body and any headers."""

    def __init__(self, reply, complete=lambda body: (404, {}), host="127.0.0.1"):
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        super().__init__((host, 0), _Handler)
        self.reply, self.complete, self.requests = reply, complete, []
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def server_bind(self):
        TCPServer.server_bind(self)  # without the look-up of its own name
        self.server_port = self.server_address[1]

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        pass  # a client that has timed out


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body, server = json.loads(self.rfile.read(int(self.headers["Content-Length"]))), self.server
        server.requests.append((self.headers, body))
        status, reply, *headers = (
            server.reply(body["messages"][0]["content"]) if "messages" in body else server.complete(body)
        )
        self.send_response(status)
        for header in [("Content-Type", "application/json"), ("Retry-After-Ms", "1"), *headers]:
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    def log_message(self, *_):
        pass
