"""mergekit's and PaddleFormers' merges, which the tests hold zoo's against, and models to merge."""

import importlib.util
import json
import sys
import types
from unittest import mock

import pytest
import torch

from support import ROOT, copy_of, read_hf, write_hf

REFERENCES = ROOT / ".venv" / "merging"


def installed(package):
    if not (REFERENCES / package).exists():
        pytest.skip(f"{package} is not installed: run tools/test")
    return REFERENCES / package


def plain(recipe):
    """With its paths as text."""
    return json.loads(json.dumps(recipe, default=str))


def mergekit(recipe, out, **options):
    if str(installed("mergekit").parent) not in sys.path:
        sys.path.append(str(REFERENCES))
    from mergekit.config import MergeConfiguration
    from mergekit.io.tasks import LoaderCache
    from mergekit.merge import MergeOptions, run_merge

    LoaderCache().loaders.clear()
    options = MergeOptions(quiet=True, copy_tokenizer=False, write_model_card=False, **options)
    run_merge(MergeConfiguration.model_validate(plain(recipe)), str(out), options)
    return read_hf(out)


def paddleformers(models, base, **settings):
    """Its arithmetic in NumPy, on each tensor. The rest of the package needs Paddle."""
    classes = {}
    for name in ("merge_method", "sparsify_method"):
        spec = importlib.util.spec_from_file_location(
            name, installed("paddleformers") / f"mergekit/{name}.py"
        )
        with mock.patch.dict(sys.modules, paddle=types.ModuleType("paddle")):
            spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        classes |= vars(module)
    defaults = dict(tensor_type="np", normalize=True, rescale=True, reserve_p=0.7, epsilon=0.14)
    defaults |= dict(ties_elect_type="sum", sparsify_type=None, weight_list=[1.0] * len(models))
    defaults |= dict(slerp_alpha=0.5, slerp_dot_threshold=0.9995, slerp_normalize_eps=1e-8)
    config = types.SimpleNamespace(**defaults | settings)
    method = classes["MergeMethod"](config, classes["SparsifyMethod"](config))
    models, base = [read_hf(model) for model in models], base and read_hf(base)
    merged = {}
    for name in models[0]:
        start = base[name].float().numpy() if base else 0
        # In f64, so that its own roundings do not count as zoo's.
        vectors = [(it[name].float().numpy() - start).astype("f8") for it in models]
        merged[name] = torch.from_numpy(method.merge(vectors) + start)
    return merged


def trained(base, to, seed, dtype=torch.float32, size=0.3, share=0.8):
    """A copy in which a `share` of the values has moved, partly in a direction common to all seeds."""
    own, common = torch.Generator().manual_seed(seed), torch.Generator().manual_seed(0)
    tensors = read_hf(base)
    for name, tensor in sorted(tensors.items()):
        if tensor.is_floating_point() and tensor.isfinite().all():
            step = (
                sum(torch.randn(tensor.shape, generator=it) for it in (own, common))
                * tensor.float().abs().mean()
            )
            step *= torch.rand(tensor.shape, generator=own) < share
            tensors[name] = (tensor.float() + size * step * (seed > 0)).to(dtype or tensor.dtype)
    return write_hf(copy_of(base, to), tensors)


def assert_one_rounding(actual, expected, steps=1):
    """Sums in another order differ by a rounding of their largest term: at most the tensor's largest."""
    assert sorted(actual) == sorted(expected)
    for name, want in expected.items():
        roundings = (actual[name] - want).abs().max() / torch.finfo(torch.float32).eps
        assert actual[name].dtype == torch.float32 and roundings <= steps * want.abs().max(), name
