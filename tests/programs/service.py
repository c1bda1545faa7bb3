"""A web service on loopback, and the backend that it asks. It prints its port, and runs until its input ends.

A request takes 20 ms in Python, 20 ms in zlib and 60 ms waiting for the backend.
With a port and a number, it is the client that makes so many requests.
"""

import http.server
import os
import socket
import sys
import threading
import time
import urllib.request
import zlib

TEXT = os.urandom(20_000).hex().encode()


def render():
    end = time.thread_time() + 0.02
    while time.thread_time() < end:
        total = 0
        for number in range(2000):
            total += number % 7


def pack():
    end = time.thread_time() + 0.02
    while time.thread_time() < end:
        zlib.compress(TEXT)


def ask_backend():
    backend.send(b"?")
    backend.recv(1)


class Shop(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        render()
        pack()
        ask_backend()
        self.send_response(204)
        self.end_headers()

    def log_message(self, *_):
        pass


if len(sys.argv) > 1:
    for _ in range(int(sys.argv[2])):
        urllib.request.urlopen(f"http://127.0.0.1:{sys.argv[1]}/").close()
    sys.exit()
backend, other_end = socket.socketpair()
if os.fork() == 0:
    backend.close()
    while other_end.recv(1):
        time.sleep(0.06)
        other_end.send(b"!")
    os._exit(0)
server = http.server.HTTPServer(("127.0.0.1", 0), Shop)
threading.Thread(target=server.serve_forever, daemon=True).start()
print(server.server_port, flush=True)
sys.stdin.read()
