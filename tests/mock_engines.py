"""Servers on loopback that compute with transformers, and reply as vLLM 0.36 and SGLang 1.0.1 do.

The replies follow each engine's source: `entrypoints/openai/completion` and `models` in vLLM, and
`entrypoints/openai/serving_completions.py` and `utils.py` in SGLang.
"""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import torch
from transformers.convert_slow_tokenizer import bytes_to_unicode

BYTE_OF = {char: byte for byte, char in bytes_to_unicode().items()}


class Refusal(Exception):
    """An HTTP status, and the reply that goes with it."""


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.body = json.loads(body) if body else None
        with contextlib.suppress(ConnectionError):
            self.server.answer(self)

    do_POST = do_CONNECT = do_GET

    def reply(self, status, content, **headers):
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in ({"Content-Length": len(content)} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serving(answer):
    """Has `answer` take each request's `Handler`, and gives the URL."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.answer = answer
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


class Engine:
    """What the two share. Without `gives_ids` it is a version that ignores the requests for token ids."""

    def __init__(self, model, tokenizer=None, *, names=("base",), adapters=None, context=256, key=None):
        self.model, self.tokenizer, self.names, self.adapters = model, tokenizer, names, adapters or {}
        self.context, self.key = context, key
        self.gives_ids = True
        self.unused = []  # Tokens that a trained model would never make likely.
        self.edit = lambda reply: None
        self.requests = []

    def __call__(self, http):
        try:
            if self.key and http.headers["Authorization"] != f"Bearer {self.key}":
                raise Refusal(401, {"error": "Unauthorized"})
            if (http.command, http.path) == ("GET", "/v1/models"):
                return http.reply(200, {"object": "list", "data": self.cards()})
            if (http.command, http.path) != ("POST", "/v1/completions"):
                raise Refusal(404, {"detail": "Not Found"})
            self.requests.append(http.body)
            reply = self.complete(http.body)
            self.edit(reply)
            http.reply(200, reply)
        except Refusal as refusal:
            http.reply(*refusal.args)

    def cards(self):
        def card(name, root, parent, context):
            return dict(id=name, owned_by=self.owner, root=root, parent=parent, max_model_len=context)

        bases = [card(name, "/models/base", None, self.context) for name in self.names]
        return bases + [card(name, f"/adapters/{name}", self.names[0], None) for name in self.adapters]

    def complete(self, request):
        prompt, most = request["prompt"], request.get("max_tokens", 16)
        if len(prompt) + most > self.context:
            raise self.refusal(400, f"the context has {self.context} tokens")
        ids, rows = self.generate(self.named(request["model"]), request, most)
        tops = [row.topk(request["logprobs"]).indices.tolist() for row in rows]
        has_ids = self.gives_ids and request.get("return_token_ids")
        before = self.decode(prompt)
        choice = dict(
            index=0,
            text=self.decode(prompt + ids)[len(before.rstrip("\ufffd")) :],
            logprobs=self.logprobs(request, ids, [row.tolist() for row in rows], tops),
            finish_reason="length",
            token_ids=ids if has_ids else None,
            prompt_token_ids=prompt if has_ids else None,
        )
        usage = dict(prompt_tokens=len(prompt), completion_tokens=len(ids))
        return dict(object="text_completion", model=request["model"], choices=[choice], usage=usage)

    @torch.no_grad()
    def generate(self, model, request, count):
        """The sampled tokens, and the log-probabilities of the whole vocabulary at each."""
        random = torch.Generator().manual_seed(request["seed"])
        new, cache, ids, rows = request["prompt"], None, [], []
        for _ in range(count):
            output = model(input_ids=torch.tensor([new]), past_key_values=cache, use_cache=True)
            rows.append(self.log_softmax(output.logits[0, -1].float(), request))
            rows[-1][self.unused] = -torch.inf
            new = torch.multinomial(rows[-1].exp(), 1, generator=random).tolist()
            ids += new
            cache = output.past_key_values
        return ids, rows

    def decode(self, ids):
        return self.tokenizer.decode(ids, skip_special_tokens=False) if self.tokenizer else ""


class Vllm(Engine):
    owner = "vllm"

    def refusal(self, status, message):
        return Refusal(status, {"error": dict(message=message, type="Error", param=None, code=status)})

    def named(self, name):
        if name not in (*self.names, *self.adapters):
            raise self.refusal(404, f"no model {name}")
        return self.adapters.get(name, self.model)

    def log_softmax(self, logits, request):
        return logits.log_softmax(-1)

    def logprobs(self, request, ids, rows, tops):
        def show(token):
            if self.gives_ids and request.get("return_tokens_as_token_ids"):
                return f"token_id:{token}"
            text = self.decode([token])
            return "" if text.endswith("\ufffd") else text

        def candidates(token, row, top):
            # The generated token is always among them, and of those with one text the likeliest stays.
            return {show(it): max(row[it], -9999.0) for it in sorted({token, *top}, key=row.__getitem__)}

        return dict(
            tokens=[show(token) for token in ids],
            token_logprobs=[max(row[token], -9999.0) for token, row in zip(ids, rows, strict=True)],
            top_logprobs=list(map(candidates, ids, rows, tops)),
        )


class Sglang(Engine):
    owner = "sglang"

    def refusal(self, status, message):
        return Refusal(status, dict(object="error", message=message, type="Error", param=None, code=status))

    def named(self, name):
        """Any name without a colon means the base, even an adapter's."""
        _, colon, adapter = name.partition(":")
        return self.adapters[adapter] if colon else self.model

    def log_softmax(self, logits, request):
        return (logits / request["temperature"]).log_softmax(-1)

    def logprobs(self, request, ids, rows, tops):
        def show(token):
            text = self.decode([token])
            piece = self.tokenizer.id_to_token(token) if "\ufffd" in text else "<0x"
            # A part of a character is Latin-1, but only in a byte-level vocabulary.
            return text if piece.startswith("<0x") else bytes(map(BYTE_OF.get, piece)).decode("latin-1")

        return dict(
            tokens=[show(token) for token in ids],
            token_logprobs=[row[token] for token, row in zip(ids, rows, strict=True)],
            text_offset=[-1] * len(ids),
            # Of those with one text, the least likely stays.
            top_logprobs=[{show(it): row[it] for it in top} for row, top in zip(rows, tops, strict=True)],
        )
