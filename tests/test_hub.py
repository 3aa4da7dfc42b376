"""The Hub as a source, against a mock on loopback that misbehaves, and against the real one."""

import itertools
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

# It reads HF_ENDPOINT once, which must be before a test sets that.
from huggingface_hub import scan_cache_dir, snapshot_download, try_to_load_from_cache
from huggingface_hub.utils._http import default_client_factory

from mock_hub import COMMIT, REPOSITORY, MockHub, MockProxy, private_authority
from runs import SMALL, files_of, same_files, start, synthetic, with_faults
from support import ROOT, SMOLLM2, zoo, zoo_json
from test_cli import on_a_terminal

TOKEN = "hf_notARealTokenAtAll"
BOTH_WAYS = pytest.mark.parametrize("how", [[], ["--stream"]], ids=["download", "stream"])


@pytest.fixture(scope="module", autouse=True)
def built_with_hub():
    if "without Hub support" in zoo("inspect", REPOSITORY, status=2, env={"HF_HUB_OFFLINE": "1"}).stderr:
        pytest.skip("zoo was built without the feature `hub`")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its larger shards span two of a stream's blocks."""
    folder = tmp_path_factory.mktemp("hub") / "model"
    synthetic(folder, "dense", "--layers=2", "--shard-gb=0.0055", **SMALL | {"vocab_size": 20000})
    (folder / "templates").mkdir()
    (folder / "templates/chat é.jinja").write_text("{{ messages }}")
    (folder / "empty.txt").touch()
    (folder / "pytorch_model.bin").write_text("another copy of the weights")
    zoo("convert", "hf-to-dist", folder, folder.parent / "dist", "--no-sync", "--tp=2")
    return folder


@pytest.fixture
def hub(model, tmp_path, monkeypatch):
    hub = MockHub(model)
    for name in list(os.environ):
        if name.startswith(("HF_", "HUGGING", "TRANSFORMERS_OFFLINE")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    for name, value in {"HF_ENDPOINT": hub.url, "HF_HOME": tmp_path / "home", "HF_TOKEN": TOKEN}.items():
        monkeypatch.setenv(name, str(value))
    yield hub
    hub.close()


@pytest.fixture
def convert(hub, model, tmp_path):
    """Converts from the mock: to the local conversion's files or to none, never showing the token."""

    def run(*options, source=REPOSITORY, status=0, **env):
        out = tmp_path / "out"
        shutil.rmtree(out, ignore_errors=True)
        done = zoo(
            "convert", "hf-to-dist", source, out, "--no-sync", "--tp=2", *options, status=status, env=env
        )
        assert same_files(model.parent / "dist", out) if done.returncode == 0 else not out.exists()
        assert TOKEN not in done.stdout + done.stderr
        return done.stderr

    return run


def python(code, **env):
    """What a fresh Python prints. huggingface_hub reads its variables when it is imported."""
    done = subprocess.run([sys.executable, "-c", code], env=os.environ | env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def wait_until(holds):
    deadline = time.monotonic() + 30
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def partial_bytes(tmp_path):
    return sum(path.stat().st_size for path in (tmp_path / "home").rglob("*.incomplete") if path.is_file())


def weights_of(hub):
    return {name: content for name, content in hub.files.items() if name.endswith(".safetensors")}


def stall_the_store(hub, word=""):
    hub.fault = lambda request: "stall" if request.at_store and word in request.path else None


def test_a_download_is_cached_where_python_finds_it(hub, convert, model, tmp_path):
    convert()
    cache = tmp_path / "home/hub"
    for name in set(files_of(model)) - {"pytorch_model.bin"}:
        with open(try_to_load_from_cache(REPOSITORY, name, cache), "rb") as file:
            assert file.read() == hub.files[name]
    assert not scan_cache_dir(cache).warnings
    assert not any("pytorch_model" in request.path for request in hub.requests)
    hub.requests.clear()
    convert()
    assert not any("/resolve/" in request.path for request in hub.requests)
    hub.requests.clear()
    convert(HF_HUB_OFFLINE="1")
    convert(source=f"{REPOSITORY}@{COMMIT}", HF_HUB_OFFLINE="1")
    assert not hub.requests
    hub.close()
    assert "using the cached" in convert()


@BOTH_WAYS
def test_the_token_goes_to_the_hub_and_no_further(hub, convert, how):
    convert(*how, source=f"{REPOSITORY}@refs/pr/1")
    sent = {(request.at_store, request.authorization) for request in hub.requests}
    assert sent == {(False, f"Bearer {TOKEN}"), (True, None)}


def test_a_stream_stores_no_weights_and_reads_them_once(hub, convert, tmp_path):
    convert("--stream")
    assert not list((tmp_path / "home").rglob("*.safetensors"))
    assert sum(path.stat().st_size for path in (tmp_path / "home").rglob("blobs/*")) < 10_000
    assert hub.weight_bytes < 1.01 * sum(map(len, hub.files.values()))


def test_a_cut_fetches_only_what_it_keeps(hub, tmp_path, monkeypatch):
    deep = synthetic(tmp_path / "deep", "moe", "--layers=12", **SMALL | {"num_experts": 64})
    store = MockHub(deep)
    monkeypatch.setenv("HF_ENDPOINT", store.url)
    options = ["--layers=0,7", "--experts=8", "--no-sync"]
    account = zoo_json("convert", "hf-to-hf", REPOSITORY, tmp_path / "streamed", "--stream", *options)
    store.close()
    zoo("convert", "hf-to-hf", deep, tmp_path / "local", *options)
    assert same_files(tmp_path / "local", tmp_path / "streamed")
    assert store.weight_bytes < 2 * account["bytes"] < 0.2 * sum(map(len, store.files.values()))


def test_quantizing_like_a_release_fetches_only_its_headers(hub, model, tmp_path, monkeypatch):
    zoo("quantize", model, tmp_path / "release", "--int4", "--keep-last=1", "--no-sync")
    release = MockHub(tmp_path / "release")
    monkeypatch.setenv("HF_ENDPOINT", release.url)
    zoo("quantize", model, tmp_path / "out", "--like", REPOSITORY, "--no-sync")
    release.close()
    assert same_files(tmp_path / "release", tmp_path / "out")
    assert 0 < release.weight_bytes < 20_000


def test_looking_fetches_only_configs_and_headers(hub, convert, tmp_path):
    zoo("inspect", REPOSITORY)
    zoo("args", REPOSITORY)
    zoo("convert", "hf-to-dist", REPOSITORY, tmp_path / "out", "--dry-run")
    assert "hf-to-dist" in zoo("convert", "dist-to-hf", REPOSITORY, tmp_path / "out", status=2).stderr
    assert 0 < hub.weight_bytes < 20_000
    assert not any("jinja" in request.path for request in hub.requests)
    assert "HF_HUB_OFFLINE" in convert(status=2, HF_HUB_OFFLINE="1")


@BOTH_WAYS
@pytest.mark.parametrize("seed", [1, 2])
def test_a_hub_that_fails_now_and_then(hub, convert, how, seed):
    faults = ["hang up", "cut short", "no ranges", (429, {"Retry-After": "0"}), (500, {}), (503, {})]
    rng = random.Random(seed)
    turns = itertools.cycle([turn for fault in rng.sample(faults, 6) for turn in (fault, None, None)])
    hub.fault = lambda request: next(turns)
    convert(*how, "--threads=1")


@BOTH_WAYS
@pytest.mark.parametrize("fault", ["cut short", "no ranges"])
def test_a_file_store_that_always_misbehaves(hub, convert, how, fault):
    hub.fault = lambda request: fault if request.at_store else None
    convert(*how)


def test_a_mirror_without_trees_fills_the_cache_alike(hub, convert, tmp_path):
    hub.fault = lambda request: (404, {}) if "/tree/" in request.path else None
    convert()
    hashes = {(entry.get("lfs") or entry)["oid"] for entry in map(hub.entry, hub.files)}
    assert {path.name for path in (tmp_path / "home").rglob("blobs/*")} < hashes


def test_an_expired_address_is_renewed(hub, convert):
    def once_per_signature(request):
        return (403, {}) if request.at_store and hub.requests[-2].at_store else None

    hub.fault = once_per_signature
    convert("--stream", "--threads=1")


@pytest.mark.parametrize("named", [{"Retry-After": "1"}, {"RateLimit": '"api";r=0;t=1'}])
def test_the_wait_that_the_hub_names_is_kept(hub, convert, named):
    times = []
    hub.fault = lambda request: times.append(time.monotonic()) or ((429, named) if len(times) == 1 else None)
    convert()
    assert times[1] - times[0] >= 1


def test_a_corrupt_download_is_not_kept(hub, convert):
    hub.fault = lambda request: "corrupt" if request.at_store else None
    assert "SHA-256" in convert(status=2)
    hub.fault = lambda request: None
    convert()


def test_a_download_goes_on_where_an_earlier_run_stopped(hub, convert):
    def one_half_only(request):
        if request.at_store:
            return (429, {"Retry-After": "3600"}) if request.range else "cut short"

    hub.fault = one_half_only
    assert "rate limit" in convert(status=2)
    hub.fault = lambda request: None
    convert()
    assert hub.weight_bytes <= sum(map(len, hub.files.values()))


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL], ids=["cancelled", "killed"])
def test_a_stopped_download_is_continued(hub, convert, tmp_path, stop):
    stall_the_store(hub)
    run = start("convert", "hf-to-dist", REPOSITORY, tmp_path / "first")
    halves = sum(len(content) // 2 for content in weights_of(hub).values())
    wait_until(lambda: partial_bytes(tmp_path) == halves)
    run.send_signal(stop)
    message = run.communicate(timeout=5)[1]
    assert stop == signal.SIGKILL or "interrupted" in message
    hub.fault, hub.weight_bytes = lambda request: None, 0
    convert()
    assert hub.weight_bytes == sum(map(len, weights_of(hub).values())) - halves
    kept = [path for path in (tmp_path / "home/hub").glob("models--*/**/*") if path.is_file()]
    assert all(
        {"blobs", "snapshots", "refs"} & set(path.parts) and ".zoo-partial" not in path.parts for path in kept
    )


@pytest.mark.parametrize("xet", [False, True], ids=["plain", "xet"])
def test_two_nodes_whose_locks_do_not_meet(hub, model, tmp_path, xet):
    """Every flock succeeds at once, and both runs are in the middle of each large file at the same time."""
    hub.xet = xet
    stall_the_store(hub, "xorbs" if xet else "")
    command = ["convert", "hf-to-dist", REPOSITORY, "--no-sync", "--tp=2"]
    with ThreadPoolExecutor() as nodes:
        runs = []
        for node in (1, 2):
            runs.append(nodes.submit(with_faults, ["flock:retval=0"], *command, tmp_path / f"out{node}"))
            stalled = node * len(weights_of(hub))
            wait_until(
                lambda stalled=stalled: (
                    any(run.done() for run in runs)
                    or sum(each.method == "GET" and bool(hub.fault(each)) for each in hub.requests) >= stalled
                )
            )
        hub.go_on.set()
        runs = [run.result() for run in runs]
    for name, content in weights_of(hub).items():
        (blob,) = (tmp_path / "home").rglob(hub.entry(name)["lfs"]["oid"])
        assert blob.stat().st_size == len(content) and blob.read_bytes() == content
    for node, run in enumerate(runs, 1):
        assert run.returncode == 0, run.stderr
        assert same_files(model.parent / "dist", tmp_path / f"out{node}")


def test_a_lock_that_holds_spares_the_second_download(hub, tmp_path):
    stall_the_store(hub)
    first = start("digest", REPOSITORY)
    wait_until(lambda: hub.weight_bytes == sum(map(len, weights_of(hub).values())))
    second = start("digest", REPOSITORY)
    wait_until(lambda: sum("/revision/" in request.path for request in hub.requests) == 2)
    time.sleep(0.5)
    hub.go_on.set()
    assert first.communicate()[0] == second.communicate()[0] and first.returncode == second.returncode == 0
    assert hub.weight_bytes == sum(map(len, weights_of(hub).values()))


@pytest.mark.parametrize("options", [[], ["--stream"], ["no trees"]], ids=["download", "stream", "mirror"])
@pytest.mark.parametrize("name", ["config.json", "jinja"])
def test_a_small_file_is_held_against_its_git_hash(hub, convert, options, name):
    def fault(request):
        if "/tree/" in request.path and "no trees" in options:
            return 404, {}
        return "corrupt" if name in request.path else None

    hub.fault = fault
    how = [option for option in options if option.startswith("--")]
    message = convert(*how, status=2)
    assert "git hash" in message and name in message
    hub.fault = lambda request: None
    convert(*how)


def test_files_with_the_same_content(hub, tmp_path):
    hub.files |= {f"copy{number}.txt": b"the same" for number in range(8)}
    done = with_faults(["flock:retval=0"], "convert", "hf-to-dist", REPOSITORY, tmp_path / "out", "--no-sync")
    assert done.returncode == 0, done.stderr
    assert [path.read_bytes() for path in (tmp_path / "out").rglob("copy*")] == 8 * [b"the same"]


@pytest.mark.parametrize(
    "look", [["inspect"], ["convert", "hf-to-dist", "--stream", "--no-sync"]], ids=["inspect", "stream"]
)
def test_looking_at_a_new_commit_leaves_the_cached_one_usable(hub, convert, tmp_path, look):
    convert()
    hub.commit = "decade" + "1" * 34
    zoo(*look, REPOSITORY, *[tmp_path / "streamed"] * ("--stream" in look))
    convert(HF_HUB_OFFLINE="1")
    found = snapshot_download(REPOSITORY, cache_dir=tmp_path / "home/hub", local_files_only=True)
    assert set(weights_of(hub)) < set(os.listdir(found))
    convert()
    assert hub.commit in try_to_load_from_cache(REPOSITORY, "config.json", tmp_path / "home/hub")


def test_looking_puts_no_index_beside_weights_of_another_format(hub, tmp_path):
    """transformers would prefer the index, and miss its shards."""
    wanted = ["config.json", "pytorch_model.bin"]
    folder = python(
        f"import huggingface_hub as h; print(h.snapshot_download('{REPOSITORY}', allow_patterns={wanted}))"
    )
    zoo("inspect", REPOSITORY)
    assert sorted(os.listdir(folder)) == wanted


@pytest.mark.parametrize(
    "env,is_sent",
    [
        ({"HF_HUB_DISABLE_IMPLICIT_TOKEN": "1"}, False),
        ({"HF_HUB_DISABLE_IMPLICIT_TOKEN": "True", "HF_TOKEN": ""}, False),
        ({"HF_HUB_DISABLE_IMPLICIT_TOKEN": "0", "HF_TOKEN": ""}, True),
        ({"HF_TOKEN_PATH": "/nonexistent", "HF_TOKEN": ""}, False),
    ],
)
def test_the_token_is_sent_when_python_sends_it(hub, convert, tmp_path, env, is_sent):
    (tmp_path / "home").mkdir()
    (tmp_path / "home/token").write_text(f"{TOKEN}\n")
    expected = f"Bearer {TOKEN}" if is_sent else None
    code = "from huggingface_hub.utils import build_hf_headers as b; print(b().get('authorization'))"
    assert python(code, **env) == str(expected)
    hub.requests.clear()
    convert(**env)
    assert {request.authorization for request in hub.requests if not request.at_store} == {expected}


def test_the_token_follows_no_second_redirect_and_no_link(hub, convert):
    def detour(request):
        if request.at_store and request.path.endswith("?signed"):
            return 302, {"Location": f"{request.path}-again"}
        if "recursive" in request.path:
            return 302, {"Location": f"{hub.store}{request.path.partition('?')[0]}"}

    hub.fault = detour
    hub.url = hub.store  # For the links to further pages.
    convert()
    at_store = [request for request in hub.requests if request.at_store]
    assert any("cursor" in each.path for each in at_store) and any("-again" in each.path for each in at_store)
    assert {request.authorization for request in at_store} == {None}


@pytest.fixture
def proxies(hub):
    proxies = {"one": MockProxy(hub), "two": MockProxy(hub)}
    yield proxies
    for proxy in proxies.values():
        proxy.close()


@pytest.mark.parametrize(
    "variables,used",
    [
        ("HTTP_PROXY=http://{one}", "one"),
        ("HTTPS_PROXY=http://{one}", None),
        ("all_proxy={one}", "one"),
        ("ALL_PROXY=http://{one} HTTP_PROXY=http://{two}", "two"),
        ("HTTP_PROXY=http://{one} http_proxy=http://{two}", "two"),
        ("HTTP_PROXY=http://{one} http_proxy=", None),
        ("HTTP_PROXY=http://{one} no_proxy=example.org,127.0.0.1", None),
        ("HTTP_PROXY=http://{one} NO_PROXY=127.0.0.1 no_proxy=example.org", "one"),
        ("HTTP_PROXY=http://{one} NO_PROXY=*", None),
        ("HTTP_PROXY=http://{one} NO_PROXY={hub},{store}", None),
    ],
)
def test_the_proxy_is_the_one_that_python_takes(hub, convert, proxies, monkeypatch, variables, used):
    hub.xet = True  # Its first request is the one that follows other rules.
    addresses = {name: proxy.address for name, proxy in proxies.items()}
    addresses |= {"hub": hub.url.removeprefix("http://"), "store": hub.store.removeprefix("http://")}
    for variable in variables.format(**addresses).split():
        monkeypatch.setenv(*variable.split("="))
    with default_client_factory() as pythons:
        pythons.get(f"{hub.url}/api/models/{REPOSITORY}/revision/main").raise_for_status()
    assert [name for name, proxy in proxies.items() if proxy.seen] == [used] * bool(used)
    convert()
    counts = {name: len(proxy.seen) for name, proxy in proxies.items()}
    assert counts == {name: len(hub.requests) * (name == used) for name in proxies}


def test_the_table_of_no_proxy_is_pythons(hub, monkeypatch):
    """A unit test holds zoo against the same table. Nothing is sent."""
    monkeypatch.setenv("ALL_PROXY", hub.url)
    for line in (ROOT / "tests/fixtures/no_proxy.txt").read_text().splitlines()[1:]:
        entry, url, way = line.split()
        monkeypatch.setenv("NO_PROXY", entry)
        with httpx.Client(verify=False) as client:
            assert (client._transport_for_url(httpx.URL(url)) is client._transport) == (way == "direct"), line


def test_a_proxy_that_is_no_address_is_not_passed_over(hub, convert):
    message = convert(status=2, HTTP_PROXY="ftp://me:secret@127.0.0.1")
    assert "HTTP_PROXY" in message and "secret" not in message and not hub.requests


def test_https_with_a_private_authority_and_a_proxy(hub, convert, model, tmp_path):
    secure = MockHub(model, private_authority(tmp_path))
    proxy = MockProxy(secure)
    try:
        assert "certificate" in convert(status=2, HF_ENDPOINT=secure.url)
        env = {"HF_ENDPOINT": secure.url, "SSL_CERT_FILE": str(tmp_path / "ca.pem")}
        secure.fault = lambda request: (
            (302, {"Location": hub.url + request.path}) if "/resolve/" in request.path else None
        )
        assert "unencrypted" in convert(status=2, **env) and not hub.requests
        secure.fault = lambda request: None
        convert(**env, HTTP_PROXY=hub.url, https_proxy=f"http://me:secret@{proxy.address}")
        assert {headers["Proxy-Authorization"] for headers in proxy.seen} == {"Basic bWU6c2VjcmV0"}
        assert not hub.requests
    finally:
        proxy.close()
        secure.close()


def came_over_xet(hub):
    ways = {
        "/v2/" in request.path for request in hub.requests if request.at_store and request.method == "GET"
    }
    assert len(ways) == 1
    return ways.pop()


def test_python_reads_the_mocks_xet(hub, model):
    """So the mock is held against a client that is not ours."""
    hub.xet = True
    hub.store = hub.store.replace("127.0.0.1", "localhost")  # Python tells hosts apart by name alone.
    name = next(iter(weights_of(hub)))
    path = python(f"import huggingface_hub as h; print(h.hf_hub_download('{REPOSITORY}', '{name}'))")
    with open(path, "rb") as file:
        assert came_over_xet(hub) and file.read() == hub.files[name]


@pytest.mark.parametrize("disable,is_used", [("", True), ("0", True), ("1", False), ("true", False)])
def test_xet_is_used_unless_disabled(hub, convert, tmp_path, disable, is_used):
    hub.xet = True
    assert "Xet" not in convert(HF_HUB_DISABLE_XET=disable)
    assert came_over_xet(hub) == is_used
    assert not any(TOKEN in (request.authorization or "") for request in hub.requests if request.at_store)
    assert not scan_cache_dir(tmp_path / "home/hub").warnings


def test_what_xet_brings_is_checked(hub, convert):
    hub.xet = True
    hub.fault = lambda request: "corrupt" if "/xorbs/" in request.path else None
    assert "SHA-256" in convert(status=2)


@pytest.mark.parametrize("step", ["xet-read-token", "reconstructions", "xorbs"])
def test_where_xet_fails_the_plain_way_is_taken(hub, convert, step):
    hub.xet = True
    hub.fault = lambda request: (400, {"X-Error-Message": TOKEN}) if step in request.path else None
    assert "without Xet" in convert()


def test_a_hub_that_falls_silent_before_xet(hub, convert):
    hub.xet = True
    hub.fault = lambda request: (
        "silence"
        if request.method == "HEAD" and hub.requests.count(request) == 2 and "safetensors" in request.path
        else None
    )
    assert "does not answer" in convert(HF_HUB_DOWNLOAD_TIMEOUT="1")


def test_a_xet_download_can_be_cancelled(hub, tmp_path):
    hub.xet = True
    stall_the_store(hub, "xorbs")
    run = start("convert", "hf-to-dist", REPOSITORY, tmp_path / "out")
    wait_until(lambda: hub.weight_bytes > 1 << 20)
    run.send_signal(signal.SIGINT)
    assert "interrupted" in run.communicate(timeout=5)[1]


def test_a_header_cannot_reach_outside_the_cache(hub, convert, tmp_path):
    hub.xet = True

    def fault(request):
        if request.method == "HEAD" and request.path.endswith(".safetensors"):
            status, headers, _ = hub.route(request, True)
            return status, headers | {"X-Linked-Etag": tmp_path / "escaped"}

    hub.fault = fault
    convert()
    assert not list(tmp_path.glob("escaped*"))


def test_a_download_shows_its_progress(hub):
    assert "downloading" in on_a_terminal("digest", REPOSITORY)


def test_refusals_are_put_plainly(hub, convert):
    assert "not found on the Hub" in convert(source="lab/other", status=2)
    hub.fault = lambda request: (403, {"X-Error-Code": "GatedRepo"})
    assert "no such folder" in convert(source="out/dist", status=2)
    hub.fault = lambda request: None
    assert "revision v9 was not found" in convert(source=f"{REPOSITORY}@v9", status=2)
    assert "HF_HUB_OFFLINE" in convert(status=2, HF_HUB_OFFLINE="1")
    assert "token" in convert(status=2, HF_TOKEN=f"{TOKEN}\nsecond line")
    gated = (403, {"X-Error-Code": "GatedRepo", "X-Error-Message": TOKEN})
    hub.fault = lambda request: gated if "/resolve/" in request.path else None
    message = convert(status=2, HF_TOKEN="")
    assert "gated" in message and "HF_TOKEN" in message
    hub.fault = lambda request: (302, {"Location": request.path})
    assert "redirects" in convert(status=2)
    hub.close()
    assert "cannot reach" in convert(status=2)


def test_a_listing_cannot_reach_outside_the_cache(hub, convert, tmp_path):
    hub.files["../../../../../escaped.txt"] = b"no"
    assert "outside" in convert(status=2)
    assert not list(tmp_path.rglob("escaped.txt"))


@pytest.mark.slow
@BOTH_WAYS
@pytest.mark.parametrize("fault,cause", [((503, {}), "HTTP 503"), ("hang up", "broke off")])
def test_a_file_store_that_stays_down(hub, convert, how, fault, cause):
    hub.fault = lambda request: fault if request.at_store else None
    message = convert(*how, status=2)
    assert cause in message and ".safetensors" in message


def test_smollm2_streams_as_it_downloads(smollm2, tmp_path):
    fresh = {"HF_HOME": str(tmp_path / "home"), "HF_HUB_CACHE": str(tmp_path / "home/hub")}
    done = zoo(
        "convert",
        "hf-to-dist",
        SMOLLM2,
        tmp_path / "streamed",
        "--stream",
        "--no-sync",
        env=fresh,
        status=None,
    )
    if "cannot reach" in done.stderr or "HF_HUB_OFFLINE" in done.stderr:
        pytest.skip(done.stderr)
    assert not list((tmp_path / "home").rglob("*.safetensors"))
    digests = [
        zoo_json("digest", source, env=fresh)["digest"]
        for source in (tmp_path / "streamed", SMOLLM2, smollm2)
    ]
    assert len(set(digests)) == 1
    shutil.rmtree(tmp_path)
