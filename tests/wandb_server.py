"""A stand-in for W&B's server on loopback, and a reader of W&B's own record of a run."""

import gzip
import json
import struct
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

_BLOCK, _HEADER = 32768, 7
SWEEP = json.dumps({"command": ["rlhf", "train", "recipe.yaml", "--local", "${args}"]})


class StandIn(ThreadingHTTPServer):
    """It hangs while `answering` is clear."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url, self.requests = f"http://127.0.0.1:{self.server_port}", []
        self.answering = threading.Event()
        self.answering.set()
        self.trials = []  # the parameters that a sweep has yet to hand out, each with its run's id

    def handle_error(self, *_):
        """A client that gave up has closed its socket."""

    def variables(self, operation):
        return [each["variables"] for each in self.requests if operation in each.get("query", "")]

    def history(self):
        files = [each.get("files", {}).get("wandb-history.jsonl", {}) for each in self.requests]
        return [json.loads(line) for file in files for line in file.get("content", [])]


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.answering.wait()
        try:
            request = json.loads(gzip.decompress(body) if body[:2] == b"\x1f\x8b" else body)
        except ValueError:
            request = {}
        self.server.requests.append(request)
        answer = _answer(request.get("variables") or {})
        if "agentHeartbeat" in request.get("query", ""):
            answer["agentHeartbeat"] = {"agent": {"id": "a"}, "commands": json.dumps(self._commands(request))}
        reply = json.dumps({"data": answer}).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply)

    def _commands(self, request):
        if not self.server.trials or json.loads(request["variables"]["runState"]):
            return []
        name, parameters = self.server.trials.pop(0)
        return [
            {
                "type": "run",
                "run_id": name,
                "program": "",
                "args": {k: {"value": v} for k, v in parameters.items()},
            }
        ]

    def log_message(self, *_):
        pass


def _answer(variables):
    """One answer for all queries: a client takes the fields that it asked for."""
    project = {"id": "p", "name": "rlhf", "entity": {"id": "e", "name": "a-team"}}
    return {
        "viewer": {"id": "u", "entity": "a-team", "username": "a-user", "teams": {"edges": []}},
        "serverInfo": {"features": []},
        "model": {**project, "bucket": None},
        "project": {
            **project,
            "sweep": {
                "id": "s",
                "name": "sweep1",
                "state": "RUNNING",
                "config": SWEEP,
                "runs": {"edges": []},
            },
        },
        "createAgent": {"agent": {"id": "a"}},
        "upsertBucket": {"bucket": {"id": "b", "name": variables.get("name"), "project": project}},
        "createRunFiles": {"runID": "b", "uploadHeaders": [], "files": []},
        "upsertView": {"view": {"id": "v", "name": variables.get("name")}, "inserted": True},
    }


def read_records(file, kind):
    """A .wandb file is a LevelDB log of protocol buffers."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, position, pending, records = file.read_bytes(), _HEADER, b"", []
    while position + _HEADER <= len(data):
        if (left := _BLOCK - position % _BLOCK) < _HEADER:
            position += left
            continue
        _, length, part = struct.unpack_from("<IHB", data, position)
        position += _HEADER + length
        pending += data[position - length : position]
        if part in (1, 4):  # whole, or the last of several
            records.append(Record.FromString(pending))
            pending = b""
    return [getattr(record, kind) for record in records if record.HasField(kind)]


def as_dict(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}
