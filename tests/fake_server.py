"""The llama-server of tests/fake_llama.py. Its faults, for `fault_when="request"`, are those of CRASHES, and
hang, refuse and short. Those of its `chat` are an HTTP status, or a word that the code below names.
"""

import json
import os
import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def begin(self, status=200):
        self.send_response(status)
        self.end_headers()

    def answer(self, document, status=200):
        self.begin(status)
        self.wfile.write(json.dumps(document).encode())

    def do_GET(self):
        self.answer({"status": "ok", "data": [{"id": self.server.fake.option("--alias")}]})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path == "/tokenize":
            tokens = list(body["content"].encode()[:2000])
            pieces = [{"id": token, "piece": chr(token)} for token in tokens]
            return self.answer({"tokens": pieces if body.get("with_pieces") else tokens})
        if "messages" in body:
            return self.chat(body, self.server.fake.settings["chat"])
        fake, prompt = self.server.fake, body["prompt"]
        self.server.leaked.append(b"x" * 1024 * int(fake.settings["leak_kib"]))
        fault = fake.fault(f"request {body['n_predict']}")
        if fault == "refuse":
            return self.answer({"error": "no slot is free"}, 500)
        known = self.server.cached if body["cache_prompt"] and fake.settings["cache"] == "kept" else []
        reused = len(known) if prompt[: len(known)] == known else 0
        self.server.cached = prompt
        count = body["n_predict"] - (fault == "short")
        drafts = {"draft_n": 10, "draft_n_accepted": 7} if fake.option("--spec-type") else {}
        last = {"stop": True, "timings": {"prompt_n": len(prompt) - reused, "predicted_n": count, **drafts}}
        speeds = [
            float(fake.settings[f"served_{name}"] or fake.settings[name]) * fake.scale
            for name in ("pp", "tg")
        ]
        last["timings"] |= {
            "prompt_ms": 1000 * len(prompt) / speeds[0],
            "predicted_ms": 1000 * (count - 1) / speeds[1],
        }
        if fake.option("--parallel") == "1":  # it takes turns
            return self.answer({**last, "tokens": [7] * count})
        if body.get("stream"):
            return self.stream(len(prompt) - reused, count, last, fault)
        self.server.running += 1
        time.sleep(0.05 * (count > 2))
        is_garbage = fake.settings["wrong"] == "beside" and self.server.running > 1
        time.sleep(0.05 * (count > 2))
        self.server.running -= 1
        ranks = [{"top_logprobs": [{"id": 7}]}]
        return self.answer({**last, "tokens": [7 + is_garbage] * count, "completion_probabilities": ranks})

    def chat(self, body, fault):
        if fault.isdigit():
            return self.answer({"error": "no chat"}, int(fault))
        if self.path == "/apply-template":
            turns = [f"<{one['role']}>{one['content']}" for one in body["messages"][fault == "forgets" :]]
            return self.answer({"prompt": "".join(turns) + "<assistant>" * (fault != "not_opened")})
        if fault == "unparsed":
            return self.answer({"error": "Failed to parse input at pos 18"}, 500)
        is_mute = fault == "no_text" or (fault == "weak" and "grammar" not in body)
        message, reason = {"role": "assistant", "content": "" if is_mute else "Blue."}, "stop"
        if "tools" in body and fault != "no_call":
            arguments = '{"colour": "red"}'[: 9 if fault == "cut_call" else None]
            message["tool_calls"] = [{"function": {"name": "paint", "arguments": arguments}}]
            reason = "length" if fault == "weak" else "tool_calls"
        if not body.get("stream"):
            choices = [{"message": message, "finish_reason": reason}]
            return self.answer({"choices": choices, "usage": {"prompt_tokens": 9}})
        self.begin()
        event = json.dumps({"choices": [{"delta": message, "finish_reason": reason}]})
        return self.wfile.write(f"data: {event}\n\n".encode() + b"data: [DONE]\n\n" * (fault != "no_end"))

    def stream(self, processed, count, last, fault):
        fake = self.server.fake
        self.begin()
        time.sleep(processed / float(fake.settings["pp"]) / fake.scale)
        for index in range(count):
            time.sleep(bool(index) / float(fake.settings["tg"]) / fake.scale)
            self.wfile.write(b'data: {"content": "a"}\n\n')
            try:
                fake.stop(fault)
            except SystemExit as stopped:
                sys.stderr.flush()
                os._exit(stopped.code)
        self.wfile.write(f"data: {json.dumps(last)}\n\n".encode())


def serve(fake):
    # `elsewhere`: as behind a wrapper script that chooses its own port.
    port = 0 if fake.settings["fault"] == "elsewhere" else int(fake.option("--port"))
    ThreadingHTTPServer.request_queue_size = 64
    server = ThreadingHTTPServer((fake.option("--host"), port), Handler)
    print(f"listening on http://127.0.0.1:{server.server_port}", file=sys.stderr, flush=True)
    server.fake, server.cached, server.running, server.leaked = fake, [], 0, []
    server.serve_forever()
