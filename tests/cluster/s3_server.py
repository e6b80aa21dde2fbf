"""moto's S3 on loopback, behind a gate that logs requests, and refuses or holds chosen ones."""

import json
import logging
import re
import sys
import threading
import time

from moto.server import create_backend_app
from werkzeug.serving import make_server
from werkzeug.wrappers import Request, Response


class Gate:
    def __init__(self):
        self.s3, self.lock = create_backend_app("s3"), threading.Lock()
        self.log, self.held, self.fault, self.released = [], [], {}, threading.Event()

    def __call__(self, environ, start_response):
        request = Request(environ)
        if request.path == "/_control":
            return self.control(json.loads(request.get_data()))(environ, start_response)
        entry = {
            "path": f"{request.method} {request.path}",
            "port": environ["REMOTE_PORT"],
            "signature": request.headers.get("Authorization"),
        }
        if status := self.refusal(entry):
            request.get_data()
            return Response(status=status)(environ, start_response)
        self.log.append(entry)
        with self.lock:  # moto's conditional writes are not atomic, and S3's are.
            return list(self.s3(environ, start_response))

    def refusal(self, entry):
        fault, released = self.fault, self.released
        if time.time() < fault.get("down_until", 0):
            self.held.append(entry)
            return fault["status"]
        if not fault or not re.search(fault["match"], entry["path"]):
            return None
        self.held.append(entry)
        if fault["seconds"]:
            self.fault = fault | {"match": "^$", "down_until": time.time() + fault["seconds"]}
        if fault["status"] is None:
            released.wait()
        return fault["status"] or 503

    def control(self, command):
        if "reset" in command:
            self.log = []
        if command:
            self.released.set()
            self.held, self.fault, self.released = [], command.get("fault", {}), threading.Event()
        return Response(json.dumps({"log": self.log, "held": self.held}))


if __name__ == "__main__":
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = make_server("127.0.0.1", 0, Gate(), threaded=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    print(server.server_port, flush=True)
    sys.stdin.read()
