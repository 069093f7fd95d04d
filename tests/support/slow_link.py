"""A proxy on loopback that holds each HTTP request back, as the way to a data centre does."""

import multiprocessing
import os
import re
import socket
import threading
import time
from contextlib import contextmanager, suppress
from types import SimpleNamespace

_REQUEST = re.compile(rb"(GET|HEAD|PUT|POST|DELETE) /")
_CHUNK = 1 << 20


@contextmanager
def slow_link(endpoint, seconds):
    """Yields its own `endpoint`, and a count of `requests`. It runs in a process of its own."""
    context = multiprocessing.get_context("fork")
    requests, port = context.Value("q"), int(endpoint.rpartition(":")[2])
    with socket.create_server(("127.0.0.1", 0), backlog=512) as door:
        proxy = context.Process(target=_serve, args=(door, port, seconds, requests), daemon=True)
        proxy.start()
        own = f"http://127.0.0.1:{door.getsockname()[1]}"
    try:
        yield SimpleNamespace(endpoint=own, requests=requests)
    finally:
        proxy.kill()
        proxy.join()


def _serve(door, port, seconds, requests):
    while True:
        client, server = door.accept()[0], socket.create_connection(("127.0.0.1", port))
        for each in (client, server):
            each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        threading.Thread(target=_delay, args=(client, server, seconds, requests)).start()
        threading.Thread(target=_answer, args=(server, client)).start()


def _delay(client, server, seconds, requests):
    with suppress(OSError):
        while data := client.recv(_CHUNK):
            if _REQUEST.match(data):
                with requests.get_lock():
                    requests.value += 1
                time.sleep(seconds)
            server.sendall(data)
        server.shutdown(socket.SHUT_WR)


def _answer(server, client):
    """Through a pipe, which copies nothing: the proxy shares its cores with what is measured."""
    out_of, into = os.pipe()
    with suppress(OSError):
        while count := os.splice(server.fileno(), into, _CHUNK):
            while count:
                count -= os.splice(out_of, client.fileno(), count)
        client.shutdown(socket.SHUT_WR)
    os.close(out_of)
    os.close(into)
