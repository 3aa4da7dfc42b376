"""Convert, quantize, merge and verify large language model checkpoints, also inside a training job.

`open` reads a checkpoint of any format. `convert`, `quantize`, `merge`, `verify` and `digest` are the
commands of those names. A `Layout` spreads a model over Megatron's ranks, and takes their parameters back.
`zoo.slime` and `zoo.vllm` fit that to those programs. PyTorch is imported when a tensor is first asked for.
"""

from ._checks import DigestCheck, DigestList, Verification, check_digest, digest, verify
from ._errors import Error, ModelWarning
from ._jobs import Account, apply_delta, convert, make_delta, merge, quantize
from ._layout import Layout, Rank
from ._megatron import load_megatron
from ._model import Model, open
from ._moves import Piece
from ._native import VERSION as __version__

__all__ = [
    "Account",
    "DigestCheck",
    "DigestList",
    "Error",
    "Layout",
    "Model",
    "ModelWarning",
    "Piece",
    "Rank",
    "Verification",
    "__version__",
    "apply_delta",
    "check_digest",
    "convert",
    "digest",
    "load_megatron",
    "make_delta",
    "merge",
    "open",
    "quantize",
    "verify",
]
