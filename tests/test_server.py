"""`zoo verify --server` against mocks of vLLM and SGLang, and against servers that misbehave."""

import json
import socket
import threading

import pytest
import tokenizers
import torch
from tokenizers import decoders, models, pre_tokenizers, processors, trainers

from adapters import PROJECTIONS, load, train
from diffusion_models import build
from mock_engines import Refusal, Sglang, Vllm, serving
from support import FIXTURES, ROOT, copy_of, tiny, zoo
from verifying import GATE, UP, edited, to_dist

VOCAB, BOS = 512, 1
KEY = 'sk-do-"not"-print'
HOSTILE = "<script>alert(1)</script>\x1b[2J\u202e\nPASS"


def train_tokenizer(kind):
    """A quarter of its tokens are parts of characters, and every text starts with BOS."""
    special = ["<unk>", "<s>", "</s>"]
    text = [(ROOT / "src" / "compare" / "sample.txt").read_text(), "é à ü " * 50]
    tokenizer = tokenizers.Tokenizer(models.BPE(byte_fallback=kind == "pieces"))
    if kind == "bytes":
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        options = dict(special_tokens=special, initial_alphabet=pre_tokenizers.ByteLevel.alphabet())
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
        options = dict(special_tokens=special + [f"<0x{byte:02X}>" for byte in range(256)])
    tokenizer.train_from_iterator(text, trainers.BpeTrainer(vocab_size=VOCAB, show_progress=False, **options))
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    saved = json.loads(tokenizer.to_str())
    del saved["added_tokens"][len(special) :]
    assert len(saved["model"]["vocab"]) == VOCAB
    return tokenizers.Tokenizer.from_str(json.dumps(saved))


def with_tokenizer(kind, to):
    folder, tokenizer = copy_of(tiny("llama", vocab_size=VOCAB), to), train_tokenizer(kind)
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return with_tokenizer("bytes", tmp_path_factory.mktemp("server") / "model")


def engine_of(folder, kind=Vllm, dtype=torch.float32, **options):
    path = folder / "tokenizer.json"
    tokenizer = tokenizers.Tokenizer.from_file(str(path)) if path.exists() else None
    return kind(load(folder, dtype), tokenizer, **options)


def swapped(model, to):
    return edited(model, to, lambda tensors: {GATE: tensors[UP], UP: tensors[GATE]})


def run(model, answer, *options, status, path="", key="", env=()):
    with serving(answer) as url:
        env = {"OPENAI_API_KEY": key} | dict(env)
        return zoo("verify", model, "--server", url + path, "--device=cpu", *options, status=status, env=env)


def check(model, answer, *options, passes=True, **more):
    return json.loads(run(model, answer, "--json", *options, status=0 if passes else 1, **more).stdout)


def no_verdict(model, answer, *options, **more):
    done = run(model, answer, *options, status=2, **more)
    assert done.stdout == ""
    return done.stderr


@pytest.mark.parametrize("gives_ids", [True, False])
@pytest.mark.parametrize("vocabulary", ["bytes", "pieces"])
@pytest.mark.parametrize("kind", [Vllm, Sglang])
def test_every_token_is_identified(kind, vocabulary, gives_ids, tmp_path):
    """Both sides compute in f32, so a single token that is taken for another would show."""
    model = with_tokenizer(vocabulary, tmp_path / "model")
    engine = engine_of(model, kind)
    engine.gives_ids = gives_ids
    ids = engine.tokenizer.get_vocab()
    letters = [it for it in [*ids, " "] if len(it) == 1 and it.isascii()]
    engine.unused = [ids[it] for it in (f"<0x{ord(letter):02X}>" for letter in letters) if it in ids]
    found = check(model, engine)["server"]
    assert found["error"] < 1e-5 and found["kl"] < 1e-9
    assert (found["engine"], found["model"], found["input"]) == (kind.owner, "base", "built_in_text")
    assert found["tokens"] >= (256 if gives_ids else 128)
    assert all(request["prompt"][0] == BOS != request["prompt"][1] for request in engine.requests)


@pytest.mark.parametrize("kind", [Vllm, Sglang])
def test_bf16_passes_and_a_wrong_layer_fails(kind, model, tmp_path):
    engine = engine_of(model, kind, torch.bfloat16)
    right = check(model, engine, "--strict")["server"]
    assert right["noise"] / 2 < right["error"] < 2 * right["noise"]
    wrong = check(swapped(model, tmp_path / "swapped"), engine, passes=False)
    assert wrong["server"]["error"] > 3 * wrong["server"]["tolerance"]
    assert wrong["summary"].startswith("the server differs from the checkpoint")


def test_the_figures_are_those_of_their_definitions(model):
    def lower(reply):
        logprobs = reply["choices"][0]["logprobs"]
        logprobs["token_logprobs"] = [value - 0.5 for value in logprobs["token_logprobs"]]
        logprobs["top_logprobs"] = [
            dict(sorted(top.items(), key=lambda it: it[1])[-1:]) for top in logprobs["top_logprobs"]
        ]
        sizes.extend(
            len({token, *top})
            for token, top in zip(logprobs["tokens"], logprobs["top_logprobs"], strict=True)
        )

    engine, sizes = engine_of(model), []
    engine.edit = lower
    found = check(model, engine, passes=False)["server"]
    assert found["error"] == pytest.approx(sum(0.5 / size for size in sizes) / 256, abs=1e-4)
    assert found["sampled_error"] == pytest.approx(0.5, abs=1e-4)
    assert found["kl"] == pytest.approx(torch.e**0.5 - 1.5, abs=1e-4)
    assert found["tolerance"] == pytest.approx(3 * found["noise"])
    check(model, engine, "--tolerance=0.6")
    assert "is over 1e-1" in check(model, engine, "--tolerance=0.6", "--max-kl=0.1", passes=False)["summary"]


def test_a_softmax_in_bf16_passes(model, tmp_path):
    """With flat logits, that rounding is nearly all of the error."""
    model = edited(
        model, tmp_path / "flat", lambda tensors: {"lm_head.weight": tensors["lm_head.weight"] / 16}
    )
    engine = engine_of(model, Sglang, torch.bfloat16)
    plain = check(model, engine)["server"]
    engine.log_softmax = lambda logits, request: logits.bfloat16().log_softmax(-1).float()
    assert check(model, engine)["server"]["noise"] > 5 * plain["noise"]


def test_a_trainers_checkpoint_with_experts_and_no_tokenizer(tmp_path):
    model = tiny("qwen3_moe")
    engine = engine_of(model, dtype=torch.bfloat16)
    assert check(to_dist(model, tmp_path / "dist", "--trainer=slime"), engine)["server"]["input"] == "random"

    def drop_an_expert(tensors):
        return {name: 0 * it for name, it in tensors.items() if "layers.1.mlp.experts.2.down" in name}

    check(model, engine_of(edited(model, tmp_path / "lost", drop_an_expert)), passes=False)


def test_a_quantized_checkpoint_is_held_to_its_own_values(tmp_path):
    model = tiny("llama", hidden_size=96, intermediate_size=128)
    zoo("quantize", model, tmp_path / "int4", "--int4", "--group-size=32")
    zoo("dequantize", tmp_path / "int4", tmp_path / "values")
    assert check(tmp_path / "int4", engine_of(tmp_path / "values"))["server"]["arithmetic"] == "bf16"
    check(tmp_path / "int4", engine_of(model), passes=False)


def test_fp8_activations_widen_the_tolerance_but_not_for_lost_scales(tmp_path):
    model, fp8 = tiny("llama", hidden_size=96, intermediate_size=128), tmp_path / "fp8"
    zoo("quantize", model, fp8, "--fp8", "--strategy=channel")
    # compressed-tensors rounds each linear layer's input to FP8, as the config asks.
    engine = engine_of(fp8, dtype=torch.bfloat16)
    found = check(fp8, engine)["server"]
    assert found["arithmetic"] == "bf16, FP8 activations"
    assert found["tolerance"] == pytest.approx(2 * found["noise"])
    assert found["noise"] / 2 < found["error"] < 2 * found["noise"]

    def lose_scales(tensors):
        return {
            name: torch.ones_like(it) for name, it in tensors.items() if "2.mlp.down_proj.weight_s" in name
        }

    zoo("dequantize", edited(fp8, tmp_path / "lost", lose_scales), tmp_path / "values")
    check(fp8, engine_of(tmp_path / "values"), passes=False)


def test_activations_that_only_modelopts_own_file_declares_count(tmp_path):
    model = copy_of(FIXTURES / "quant" / "modelopt-fp8", tmp_path / "model", quantization_config=None)
    zoo("dequantize", model, tmp_path / "values")
    assert "FP8 activations" in check(model, engine_of(tmp_path / "values"))["server"]["arithmetic"]


def test_another_vocabulary_fails(model):
    report = check(tiny("llama"), engine_of(model), passes=False)
    assert report["settings"][0]["name"] == "vocab_size"


def test_a_model_that_predicts_no_tokens_is_refused(model, tmp_path):
    assert "gives scores" in no_verdict(FIXTURES / "trainers" / "critic" / "hf", engine_of(model))
    build("qwen_image21").save_pretrained(tmp_path)
    assert "a diffusion model predicts none" in no_verdict(tmp_path, engine_of(model))


def test_a_damaged_checkpoint_fails(model, tmp_path):
    broken = edited(model, tmp_path / "nan", lambda tensors: {UP: tensors[UP] * torch.nan})
    assert "NaN" in check(broken, engine_of(model), passes=False)["problems"][0]["message"]


@pytest.mark.parametrize("kind", [Vllm, Sglang])
def test_adapters_are_chosen_by_name(kind, model, tmp_path):
    adapted = train(model, tmp_path / "adapter", target_modules=PROJECTIONS)
    engine, lora = engine_of(model, kind, adapters={"tuned": adapted}), ["--lora", tmp_path / "adapter"]
    assert any("has adapters too" in note for note in check(model, engine)["notes"])
    assert check(model, engine, *lora, "--server-model=tuned")["server"]["error"] < 1e-5
    check(model, engine, "--server-model=tuned", passes=False)
    assert "several models: base" in no_verdict(model, engine, *lora)
    assert "no model named tunde" in no_verdict(model, engine, "--server-model=tunde")


def test_several_names(model):
    engine = engine_of(model, names=("base", "alias"))
    assert check(model, engine)["server"]["model"] == "base"
    engine.cards = lambda: [{"id": "base"}, {"id": "alias"}]
    assert "--server-model" in no_verdict(model, engine)
    assert check(model, engine, "--server-model=alias")["server"]["model"] == "alias"


@pytest.mark.parametrize("path", ["", "/", "/v1", "/v1/", "/v1/completions", "/v1/chat/completions"])
def test_forms_of_the_url(path, model):
    def answer(http):
        paths.append(http.path)
        http.reply(404, {})

    paths = []
    assert "HTTP 404" in no_verdict(model, answer, path=path)
    assert paths == ["/v1/models", "/v1/completions"]


def test_text_and_lengths(model):
    engine, text = engine_of(model, context=48), "The sum of é and 3 is"
    found = check(model, engine, "--text", text)["server"]
    assert (found["input"], engine.requests[0]["prompt"]) == ("given_text", engine.tokenizer.encode(text).ids)
    assert "takes 48 tokens" in no_verdict(model, engine, "--seq-len=40")
    found = check(model, engine_of(model, context=512), "--seq-len=200")["server"]
    assert (found["prompts"], found["tokens"]) == (1, 256)


def test_a_server_that_takes_only_openais_fields(model):
    def complete(request):
        if "top_k" in request:
            raise Refusal(422, {"detail": "unknown field"})
        return Vllm.complete(engine, request)

    engine = engine_of(model)
    engine.complete = complete
    assert check(model, engine)["server"]["error"] < 1e-5


def test_a_request_that_fails_is_made_again_shorter(model):
    def fail_if_long(reply):
        if reply["usage"]["completion_tokens"] > 16:
            raise engine.refusal(500, "the text is not UTF-8")

    engine = engine_of(model)
    engine.edit = fail_if_long
    report = check(model, engine)
    assert report["server"]["tokens"] == 256
    assert any("8 requests failed" in note and "not UTF-8" in note for note in report["notes"])


def in_choice(**fields):
    return lambda reply: reply["choices"][0].update(fields)


def in_logprobs(field, change):
    def edit(reply):
        logprobs = reply["choices"][0]["logprobs"]
        logprobs[field] = change(logprobs[field])

    return edit


def crash(reply):
    raise Refusal(500, {"error": {"message": "the engine is dead"}})


@pytest.mark.parametrize(
    "edit, saying",
    [
        (in_choice(logprobs=None), "gives no log-probabilities"),
        (in_choice(logprobs=dict(tokens=[], token_logprobs=[], top_logprobs=[])), "no log-probabilities"),
        (in_logprobs("token_logprobs", lambda values: [None] * len(values)), "gives no log-probabilities"),
        (in_logprobs("token_logprobs", lambda values: [*values[:-1], None]), "has no log-probability"),
        (in_logprobs("token_logprobs", lambda values: [7.5] * len(values)), "logprobs_mode"),
        (in_logprobs("token_logprobs", lambda values: [float("nan")] * len(values)), "not JSON"),
        (in_logprobs("token_logprobs", lambda values: values[1:]), "differ in length"),
        (in_choice(token_ids=[-1]), "malformed"),
        (lambda reply: reply["choices"][0]["prompt_token_ids"].insert(0, BOS), "changed the prompt"),
        (lambda reply: reply["usage"].update(prompt_tokens=33), "sent 32 tokens, and ran 33"),
        (lambda reply: reply.update(choices=[]), "exactly one choice"),
        (crash, "HTTP 500 Internal Server Error: the engine is dead"),
    ],
)
def test_a_reply_that_allows_no_verdict(edit, saying, model):
    engine = engine_of(model)
    engine.edit = edit
    assert saying in no_verdict(model, engine)


def test_text_alone_needs_the_tokenizer(model):
    engine = engine_of(model, Sglang)
    engine.gives_ids = False
    assert "must have the tokenizer" in no_verdict(tiny("llama", vocab_size=VOCAB), engine)


def test_a_server_that_is_down(model):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        done = zoo("verify", model, "--server", f"127.0.0.1:{closed.getsockname()[1]}", status=2)
    assert "cannot reach the server" in done.stderr


@pytest.mark.parametrize(
    "start, piece, pause, saying",
    [
        (b"", b"", 0.1, "no whole reply within"),
        (b"HTTP/1.1 200 OK\r\nX: ", b"x", 0.1, "no whole reply within"),
        (b"HTTP/1.1 200 OK\r\n\r\n", b" ", 0.1, "no whole reply within"),
        (b"HTTP/1.1 200 OK\r\n\r\n", b" " * 2**20, 0, "larger than 16 MiB"),
    ],
    ids=["silent", "trickling headers", "trickling body", "endless"],
)
def test_a_reply_that_never_ends(start, piece, pause, saying, model):
    def answer(http):
        if http.command == "GET":
            return http.reply(200, {"data": [{"id": "base"}]})
        http.wfile.write(start)
        while not ended.wait(pause):
            http.wfile.write(piece)

    ended = threading.Event()
    try:
        assert saying in no_verdict(model, answer, f"--server-timeout={1 if pause else 60}")
    finally:
        ended.set()


def test_a_reply_that_breaks_off_or_is_a_page(model):
    def break_off(http):
        http.reply(200, b'{"data"', **{"Content-Length": 100})
        http.close_connection = True

    assert "broke off" in no_verdict(model, break_off)
    assert "not JSON" in no_verdict(model, lambda http: http.reply(200, b"<html>Sign in</html>"))
    assert "serves no model" in no_verdict(model, lambda http: http.reply(200, {"data": []}))


def test_no_other_address_is_contacted(model):
    contacts = []
    with serving(lambda http: (contacts.append(http.path), http.reply(502, {}))) as other:
        names = ["http_proxy", "HTTP_PROXY", "https_proxy", "all_proxy", "ALL_PROXY", "HF_ENDPOINT"]
        check(model, engine_of(model), env=dict.fromkeys(names, other) | {"no_proxy": "", "NO_PROXY": ""})
        for status in (301, 307):
            said = no_verdict(model, lambda http, status=status: http.reply(status, {}, Location=other))
            assert f"redirects to {other}" in said
    assert contacts == []


def test_the_key_is_sent_and_never_shown(model, tmp_path):
    engine = engine_of(model, key=KEY, names=(f"model of {KEY}",))
    assert "set OPENAI_API_KEY" in no_verdict(model, engine)
    done = run(model, engine, "--json", "--report", tmp_path / "page.html", status=0, key=KEY)
    shown = [done.stdout, done.stderr, (tmp_path / "page.html").read_text()]
    for status, field in [(401, "message"), (401, "other"), (200, "data")]:

        def echo(http, status=status, field=field):
            http.reply(status, {field: http.headers["Authorization"]})

        shown.append(no_verdict(model, echo, key=KEY))
        assert "Bearer ***" in shown[-1]
    shown.append(no_verdict(model, engine, key=f"{KEY}\nX: y"))
    with serving(engine) as url:
        for with_secret in (url.replace("//", "//me:sk-do-not@"), f"{url}/v1?key=sk-do-not"):
            shown.append(zoo("verify", model, "--server", with_secret, status=2).stderr)
            assert "put the server's key in OPENAI_API_KEY" in shown[-1]
    assert [text for text in shown if "sk-do" in text] == []


def test_the_servers_text_stays_text(model, tmp_path):
    engine = engine_of(model, names=(HOSTILE,))
    engine.owner = HOSTILE
    done = run(model, engine, "--report", tmp_path / "page.html", status=0)
    page = (tmp_path / "page.html").read_text()
    assert "&lt;script&gt;" in page and "<script" not in page and "log-probabilities: error" in page
    assert done.stdout.splitlines()[-1].startswith("PASS: the server agrees with the checkpoint on 256")
    assert done.stdout.count("\nPASS") == 1
    errors = [
        no_verdict(model, engine, "--server-model=other"),
        no_verdict(model, lambda http: http.reply(400, {"message": HOSTILE + "x" * 10**6})),
        no_verdict(model, lambda http: http.reply(200, HOSTILE.encode())),
    ]
    assert all("alert(1)" in text and len(text) < 1000 and "\nPASS" not in text for text in errors)
    for text in [done.stdout, page, check(model, engine)["server"]["model"], *errors]:
        assert "\x1b" not in text and "\u202e" not in text


@pytest.mark.parametrize(
    "option",
    ["B", "--weights-only", "--exact", "--part=0/2", "--precision=bf16", "--server-timeout=0"]
    + ["--server-timeout=nan", "--server-timeout=1e99"],
)
def test_options_that_do_not_go_with_a_server(option, model):
    contacts = []
    no_verdict(model, lambda http: (contacts.append(http.path), http.reply(502, {})), option)
    assert contacts == []
