"""A real llama.cpp server on loopback, and a Llama checkpoint as the GGUF file that it serves."""

import contextlib
import fcntl
import json
import os
import shutil
import socket
import subprocess
import tempfile
import time
import urllib.request
from pathlib import Path

import gguf
import pytest

from support import read_hf


def server_program():
    """llama-server: that of ZOO_LLAMA_SERVER or PATH, or else conda-forge's, installed once."""
    if found := os.environ.get("ZOO_LLAMA_SERVER") or shutil.which("llama-server"):
        return Path(found)
    prefix = Path(tempfile.gettempdir()) / f"zoo-llama-cpp-{os.getuid()}"
    installed = prefix / "installed"
    with open(f"{prefix}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not installed.exists():
            if not shutil.which("micromamba"):
                pytest.skip("llama-server is not on PATH, and there is no micromamba to install it with")
            shutil.rmtree(prefix, ignore_errors=True)
            command = ["micromamba", "create", "-y", "-p", prefix, "-c", "conda-forge", "llama.cpp=*=cpu*"]
            done = subprocess.run(command, capture_output=True, text=True)
            if done.returncode:
                pytest.skip(f"llama.cpp could not be installed: {done.stderr[-500:]}")
            installed.touch()
    return prefix / "bin" / "llama-server"


def write_gguf(folder, path, kind="F32"):
    """A Llama with SmolLM2's tokenizer, by the gguf package, with its matrices in the type `kind`."""
    config = json.loads((folder / "config.json").read_text())
    heads, groups = config["num_attention_heads"], config["num_key_value_heads"]
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(groups)
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])

    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    tokens = sorted(tokenizer["model"]["vocab"], key=tokenizer["model"]["vocab"].get)
    special = {token["content"] for token in tokenizer["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType["CONTROL" if it in special else "NORMAL"] for it in tokens])
    writer.add_token_merges(tokenizer["model"]["merges"])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, tensor in read_hf(folder).items():
        # llama.cpp's RoPE turns neighbouring rows of a head, and transformers' its two halves.
        if count := {"q_proj": heads, "k_proj": groups}.get(name.split(".")[-2]):
            tensor = tensor.view(count, 2, -1, tensor.shape[1]).transpose(1, 2).reshape(tensor.shape)
        stored = gguf.GGMLQuantizationType[kind if tensor.ndim == 2 else "F32"]
        values = gguf.quantize(tensor.float().numpy(), stored)
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), values, raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@contextlib.contextmanager
def llama_server(model, *options):
    """Serves a GGUF file, and gives the server's URL."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    url, log = f"http://127.0.0.1:{port}", model.with_suffix(".log")
    command = [server_program(), "-m", model, "--host", "127.0.0.1", "--port", str(port), "-c", "2048"]
    # Its threads spin while they wait for each other, which is very slow beside other tests.
    command += ["--threads", "1"]
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with log.open("w") as file, subprocess.Popen([*command, *options], stdout=file, stderr=file) as process:
        try:
            for _ in range(600):
                assert process.poll() is None, log.read_text()
                with contextlib.suppress(OSError), direct.open(f"{url}/health", timeout=5):
                    break
                time.sleep(0.2)
            else:
                pytest.fail(f"llama-server did not start: {log.read_text()}")
            yield url
        finally:
            process.kill()
