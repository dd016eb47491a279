"""OpenAI's completions API on plain transformers, in the forms of vLLM's and SGLang's sources."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import torch

from tests.reference import Reference


class Completions(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, folder, flavour="vllm", key=None):
        super().__init__(("127.0.0.1", 0), Handler)
        self.reference, self.flavour, self.key = Reference(folder), flavour, key
        self.url, self.names = f"http://127.0.0.1:{self.server_port}", ["served"]
        self.fault = lambda number, body: None  # a status to answer with instead
        self.requests, self.keys_seen, self.lock = 0, set(), threading.Lock()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    @torch.no_grad()
    def choice(self, prompt, body):
        ids, steps, reason = list(prompt), [], "length"
        bias = torch.zeros(self.reference.model.config.vocab_size)
        for token, value in body.get("logit_bias", {}).items():
            bias[int(token)] = value
        for _ in range(body["max_tokens"]):
            logits = self.reference.model(torch.tensor([ids])).logits[0]
            if body.get("echo") and not steps:
                steps = [None, *logits[:-1].log_softmax(-1)]
            ids.append(int((logits[-1] + bias).argmax()))
            steps.append((logits[-1] + bias * (self.flavour == "sglang")).log_softmax(0))
            if ids[-1] == self.reference.tokenizer.eos_token_id:
                reason = "stop"
                break
        shown = ids[-len(steps) :]
        text = self.reference.tokenizer.decode(shown, skip_special_tokens=True)
        choice = {"text": text, "finish_reason": reason, "token_ids": ids[len(prompt) :]}
        return choice | {"logprobs": self._logprobs(shown, steps, body.get("logprobs"))}

    def _logprobs(self, ids, steps, count):
        def name(token):
            return f"token_id:{token}" if self.flavour == "vllm" else self.reference.decode([token])

        def top(step):
            return {name(token): float(step[token]) for token in step.topk(count).indices.tolist()}

        pairs = list(zip(ids, steps, strict=True))
        return count and {
            "tokens": list(map(name, ids)),
            "token_logprobs": [None if step is None else float(step[t]) for t, step in pairs],
            "top_logprobs": [None if step is None else top(step) for step in steps],
        }


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        cards = [{"id": name, "owned_by": self.server.flavour} for name in self.server.names]
        self._answer(None, lambda: {"data": cards})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))

        def choices():
            found = [self.server.choice(prompt, body) for prompt in body["prompt"]]
            return {"choices": [choice | {"index": n} for n, choice in enumerate(found)]}

        self._answer(body, choices)

    def _answer(self, body, make):
        server, given = self.server, self.headers["Authorization"]
        with server.lock:
            server.requests += 1
            server.keys_seen.add(given)
            is_locked_out = server.key and given != f"Bearer {server.key}"
            status = 401 if is_locked_out else server.fault(server.requests, body)
            data = json.dumps({"error": f"no, {given}"} if status else make()).encode()
        self.send_response(status or 200)
        self.send_header("Content-Length", len(data))
        self.send_header("Location", "/elsewhere")
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass
