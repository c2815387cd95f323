"""The body of both stand-ins. `stand_ins.py` writes it out as an executable.

Acts of both:   connect; hang (never connects); stubborn (connects and ignores SIGTERM);
                noisy (connects amid long, binary and countless lines).
Of cloudflared: rate_limited, offline, bad_token, unauthorized; status:CODE, as newer versions
                report a refusal. SIGUSR1 drops or mends the connection.
Of ngrok:       offline; session:CODE and endpoint:CODE, to fail there with ERR_NGROK_CODE.
                SIGUSR1 logs a quota error, or a new session after one.
"""

import contextlib
import json
import os
import signal
import socket
import socketserver
import sys
import threading
import time
from pathlib import Path
from urllib.parse import urlsplit


def option(name):
    return sys.argv[sys.argv.index(name) + 1]


def listen(handle):
    server = socketserver.ThreadingTCPServer(
        ("127.0.0.1", 0), lambda client, *_: handle(client), bind_and_activate=False
    )
    server.daemon_threads = True
    server.request_queue_size = 256
    server.server_bind()
    server.server_activate()
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return f"127.0.0.1:{server.server_address[1]}"


def serve_json(answer):
    """`answer(method, path, body)` gives a status and a JSON value."""

    def handle(client):
        with contextlib.suppress(OSError, ValueError), client.makefile("rb") as stream:
            method, path, _ = stream.readline().decode().split()
            length = 0
            while header := stream.readline().strip().lower():
                if header.startswith(b"content-length:"):
                    length = int(header.split(b":")[1])
            status, value = answer(method, path, json.loads(stream.read(length) or "null"))
            client.sendall(f"HTTP/1.0 {status} -\r\n\r\n{json.dumps(value)}".encode())

    return listen(handle)


def forward(client, url):
    def pump(source, sink):
        sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with contextlib.suppress(OSError):
            while data := source.recv(65536):
                sink.sendall(data)
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)

    target = urlsplit(url)
    with (
        contextlib.suppress(OSError),
        socket.create_connection((target.hostname, target.port)) as s,
    ):
        threading.Thread(target=pump, args=(client, s), daemon=True).start()
        pump(s, client)


def make_noise(stream):
    stream.buffer.write(b"x" * 200_000 + b"\n\xff\xfe\n" + b"chatter\n" * 500)
    stream.flush()


def cloudflared(act, hostname, plan, origin):
    def say(level, text):
        print(f"2026-01-01T00:00:00Z {level} {text}", file=sys.stderr, flush=True)

    named = "run" in sys.argv
    origin["url"] = option("--url")
    if act == "bad_token" or (named and not os.environ.get("TUNNEL_TOKEN")):
        print("Provided Tunnel token is not valid.", file=sys.stderr)
        print("See 'cloudflared tunnel run --help'.", file=sys.stderr)
        sys.exit(255)
    if not named:
        say("INF", "Requesting new quick Tunnel on trycloudflare.com...")
    if act == "rate_limited":
        say(
            "ERR",
            "Error unmarshaling QuickTunnel response: error code: 1015 "
            'error="invalid character" status_code="429 Too Many Requests"',
        )
        sys.exit("failed to unmarshal quick Tunnel: invalid character")
    if act.startswith("status:"):
        sys.exit(f"quick tunnel provisioning failed with status {act.removeprefix('status:')}")
    if act == "offline":
        sys.exit(
            'failed to request quick Tunnel: Post "https://api.trycloudflare.com/tunnel": '
            "dial tcp: no such host"
        )
    connected = act not in ("hang", "unauthorized")
    config_polls = 0

    def toggle(*_):
        nonlocal connected
        connected = not connected

    def answer(method, path, body):
        nonlocal config_polls
        if path == "/ready":
            return (200 if connected else 503), {"readyConnections": int(connected)}
        if path == "/quicktunnel":
            return 200, {"hostname": "" if named else hostname}
        if path == "/config" and plan["routes"] is not None:
            config_polls += 1  # the dashboard's routes come a moment after the connection
            routes = plan["routes"] if config_polls > 1 else {}
            routes = {**routes, "": "http_status:404"}
            ingress = [{"hostname": h, "path": None, "service": s} for h, s in routes.items()]
            return 200, {"version": 1, "config": {"ingress": ingress}}
        return 404, None

    signal.signal(signal.SIGUSR1, toggle)
    if not named:
        say("INF", f"|  https://{hostname}  |")
    say("INF", f"Starting metrics server on {serve_json(answer)}/metrics")
    if act == "unauthorized":
        say("ERR", 'Register tunnel error from server side error="Unauthorized: Invalid secret"')
    if act == "noisy":
        make_noise(sys.stderr)


def ngrok(act, hostname, plan, origin):
    def say(level, message, more=""):
        print(f't=2026-01-01T00:00:00+0000 lvl={level} msg="{message}" {more}', flush=True)

    place, _, code = act.partition(":")
    token = json.loads(Path(option("--config")).read_text().split("authtoken:")[1].split("\n")[0])
    refusal = f"refused.\nYour authtoken: {token}\r\n\r\nERR_NGROK_{code}\r\n"
    troubled = False

    def toggle(*_):
        nonlocal troubled
        if troubled := not troubled:
            say("eror", "session closing", 'err="over the limit ERR_NGROK_727"')
        else:
            say("info", "client session established")

    def answer(method, path, body):
        if path != "/api/endpoints":
            return 404, None
        if method == "GET":
            return 200, {"endpoints": []}
        if place == "endpoint":
            return 502, {"msg": "failed to start tunnel", "details": {"err": refusal}}
        origin["url"] = body["upstream"]["url"]
        return 201, {**body, "url": f"https://{hostname}"}

    signal.signal(signal.SIGUSR1, toggle)
    say("info", "starting web service", f"obj=web addr={serve_json(answer)}")
    if place == "session":
        say("eror", "failed to reconnect session", f"err={json.dumps(refusal)}")
        sys.exit("\n".join(f"ERROR:  {line}" for line in refusal.splitlines()))
    if act == "offline":
        say("eror", "failed to reconnect session", 'err="dial tcp: no such host"')
    elif act != "hang":
        say("info", "client session established")
        say("info", "tunnel session started")
    if act == "noisy":
        make_noise(sys.stdout)


def main(name, journal, plan):
    number = Path(journal).read_text().count("\n")
    act = plan["acts"][min(number, len(plan["acts"]) - 1)]
    if act == "stubborn":
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    behave, domain = {
        "cloudflared": (cloudflared, "trycloudflare.com"),
        "ngrok": (ngrok, "ngrok-free.app"),
    }[name]
    # Under .invalid, so that a test which calls the public URL by mistake reaches nobody.
    hostname = f"stand-in-{number + 1}.{domain}.invalid"
    origin = {}
    config = Path(option("--config"))
    run = {
        "pid": os.getpid(),
        "arguments": sys.argv[1:],
        "environment": dict(os.environ),
        "config_path": str(config),
        "config": config.read_text(),
        "config_mode": config.stat().st_mode & 0o777,
        "public_url": f"https://{hostname}",
        "address": "http://" + listen(lambda client: forward(client, origin["url"])),
    }
    with Path(journal).open("a") as file:
        file.write(json.dumps(run) + "\n")
    behave(act, hostname, plan, origin)
    while True:
        time.sleep(0.05)  # a signal that lands on another thread is handled only when this wakes
