"""A stand-in for Pyroscope's `POST /ingest` on the loopback interface.

It prints its port, and then a line of JSON for each request, whose body it saves in a file. It refuses as
many requests as its argument says before it accepts any.
"""

import itertools
import json
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

numbers = itertools.count(1)


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        number = next(numbers)
        is_accepted = number > int(sys.argv[1])
        if is_accepted:
            url, file = urlsplit(self.path), f"body-{number}"
            Path(file).write_bytes(body)
            request = {"path": url.path, "query": dict(parse_qsl(url.query)), "file": file}
            print(json.dumps(request | {"type": self.headers["Content-Type"]}), flush=True)
        self.send_response(200 if is_accepted else 503)
        self.send_header("Content-Length", "0")
        self.end_headers()


server = HTTPServer(("127.0.0.1", 0), Handler)
print(server.server_port, flush=True)
server.serve_forever()
