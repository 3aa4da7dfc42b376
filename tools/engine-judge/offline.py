"""Keeps the engines off the network and on one core. Import it before them."""

import os
import warnings

os.environ.update(
    DO_NOT_TRACK="1",
    GLOO_SOCKET_IFNAME="lo",
    HF_HUB_OFFLINE="1",
    OMP_NUM_THREADS="1",
    SGLANG_HOST_IP="127.0.0.1",
    SGLANG_USE_MESSAGE_QUEUE_BROADCASTER="false",
    TORCHDYNAMO_DISABLE="1",
    TQDM_DISABLE="1",
    VLLM_DIST_IDENT="judge",
    VLLM_HOST_IP="127.0.0.1",
    VLLM_NO_USAGE_STATS="1",
    VLLM_TARGET_DEVICE="cpu",
    CUDA_VISIBLE_DEVICES="",
)
os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
warnings.simplefilter("ignore")
