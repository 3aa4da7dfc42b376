"""The Hub as a source, against a mock on loopback that misbehaves, and against the real one."""

import itertools
import random
import shutil
import time

import pytest

# It reads HF_ENDPOINT once, which must be before a test sets that.
from huggingface_hub import scan_cache_dir, try_to_load_from_cache

from mock_hub import COMMIT, REPOSITORY, MockHub
from runs import SMALL, files_of, same_files, synthetic
from support import SMOLLM2, zoo, zoo_json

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
    for name in ("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"):
        monkeypatch.delenv(name, raising=False)
    for name, value in {
        "HF_ENDPOINT": hub.url,
        "HF_HOME": tmp_path / "home",
        "HF_TOKEN": TOKEN,
        "NO_PROXY": "127.0.0.1",
    }.items():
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


def test_the_wait_that_the_hub_names_is_kept(hub, convert):
    times = []
    hub.fault = lambda request: (
        times.append(time.monotonic()) or ((429, {"Retry-After": "1"}) if len(times) == 1 else None)
    )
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
