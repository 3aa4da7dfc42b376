"""Let Megatron-Bridge build a model on CPU ranks, and fill it from either kind of checkpoint."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from megatron.bridge import AutoBridge
from megatron.bridge.training import config as training
from megatron.bridge.training.checkpointing import load_checkpoint
from megatron.bridge.training.state import GlobalState
from megatron.core import parallel_state, tensor_parallel
from megatron.core.num_microbatches_calculator import init_num_microbatches_calculator

Model = list[Any]  # Bridge's form: one module for each virtual pipeline stage.

# They choose kernels and communication, and change no key or shape. `run_config.yaml` records them.
CPU_SETTINGS: dict[str, Any] = dict(
    apply_rope_fusion=False,
    bias_activation_fusion=False,
    bias_dropout_fusion=False,
    cross_entropy_loss_fusion=False,
    deterministic_mode=True,
    gdn_kernel_backend="torch",
    gradient_accumulation_fusion=False,
    masked_softmax_fusion=False,
    moe_grouped_gemm=False,
    moe_permute_fusion=False,
    moe_router_fusion=False,
    moe_router_load_balancing_type="none",
    moe_shared_expert_overlap=False,
    moe_token_dispatcher_type="alltoall",
    parallel_output=False,
    persist_layer_norm=False,
    sequence_parallel=False,
    use_cpu_initialization=True,
)


@dataclass(frozen=True)
class Ranks:
    """Sizes of tensor, pipeline, expert and expert tensor parallelism, and the virtual stages of a rank."""

    tp: int = 1
    pp: int = 1
    ep: int = 1
    etp: int = 1
    vpp: int | None = None

    @property
    def world(self) -> int:
        return self.pp * max(self.tp, self.ep * self.etp)

    def settings(self) -> dict[str, Any]:
        return dict(
            tensor_model_parallel_size=self.tp,
            pipeline_model_parallel_size=self.pp,
            expert_model_parallel_size=self.ep,
            expert_tensor_parallel_size=self.etp,
            virtual_pipeline_model_parallel_size=self.vpp,
        )

    def join(self) -> None:
        """Make Megatron's process groups. Every rank calls this first."""
        parallel_state.initialize_model_parallel(**self.settings())
        tensor_parallel.model_parallel_cuda_manual_seed(0)


def precision(dtype: torch.dtype) -> dict[str, Any]:
    settings: dict[str, Any] = dict(
        params_dtype=dtype,
        pipeline_dtype=dtype,
        autocast_dtype=dtype,
        bf16=dtype == torch.bfloat16,
        fp16=False,
    )
    if dtype == torch.float32:
        # Sparse attention would round its indexer's head weights to bf16, and choose other tokens near a tie.
        settings["dsa_indexer_weights_proj_output_dtype"] = "fp32"
        settings["dsa_indexer_weights_proj_use_quantization"] = False
        settings["dsa_indexer_kpool_use_quantization"] = False
    return settings


def needs_own_code(config: Any) -> bool:
    """Whether Bridge takes modules from the release's code. `remote_code.py` answers in its place."""
    return config.model_type == "kimi_k25"


def build(bridge: AutoBridge, ranks: Ranks, dtype: torch.dtype, *, weights: bool) -> tuple[Any, Model]:
    """Bridge's config and model, chosen as `AutoBridge.import_ckpt` chooses them."""
    bridge.trust_remote_code = needs_own_code(bridge.hf_pretrained.config)
    has_builder = bridge._model_bridge.USE_MODEL_CONFIG_FOR_CONVERSION
    config = bridge.get_model_config() if has_builder else bridge.to_megatron_provider(load_weights=weights)
    settings = CPU_SETTINGS | ranks.settings() | precision(dtype)
    if ranks.tp > 1:
        settings["should_pad_vocab"] = True
        # Sparse attention insists on it, and this family's config does not turn it on again.
        settings["sequence_parallel"] = bridge.hf_pretrained.config.model_type == "glm5_next"
    for name, value in settings.items():
        if hasattr(config, name):
            setattr(config, name, value)
    # Bridge's runner calls this after it has changed the sizes.
    if ranks.pp > 1 and (lay_out := getattr(config, "_pipeline_model_parallel_layout_builder", None)):
        config.pipeline_model_parallel_layout = lay_out(ranks.pp, ranks.vpp)
    if has_builder:
        bare: dict[str, Any] = dict(wrap_with_ddp=False, mixed_precision_wrapper=None)
        return config, bridge.get_model(config, load_weights=weights, **bare)
    config.finalize()
    return config, config.provide_distributed_model(wrap_with_ddp=False, use_cpu_initialization=True)


def global_state(model: Any, checkpoint: Any, optimizer: Any, **sections: Any) -> GlobalState:
    """Bridge's state of a run with these sections of its config, as far as saving and loading need it."""
    absent = dict.fromkeys(("train", "scheduler", "dataset", "tokenizer", "dist"))
    state = GlobalState()
    state._cfg = training.ConfigContainer(  # The public setter also installs signal handlers.
        model=model,
        checkpoint=checkpoint,
        optimizer=optimizer,
        logger=training.LoggerConfig(),
        **(absent | sections),
    )
    init_num_microbatches_calculator(rank=0, global_batch_size=1, micro_batch_size=1, data_parallel_size=1)
    return state


def load_for_training(bridge: AutoBridge, ranks: Ranks, dist: Path) -> Model:
    """An fp32 model, filled as a run with `checkpoint.pretrained_checkpoint=DIST` fills it."""
    config, model = build(bridge, ranks, torch.float32, weights=False)
    for parameter in model[0].parameters():
        parameter.data.fill_(torch.nan)  # What the checkpoint does not cover then equals nothing.
    checkpoint = training.CheckpointConfig(pretrained_checkpoint=str(dist))
    state = global_state(config, checkpoint, training.OptimizerConfig(use_distributed_optimizer=False))
    load_checkpoint(state, model, None, None)
    return model


def load_by_itself(dist: Path, ranks: Ranks, hf: Path | None) -> Model:
    """An fp32 model that Bridge builds from what DIST says of itself."""
    if hf:
        bridge = AutoBridge.from_auto_config(str(dist), str(hf))
    else:  # `load_megatron_model` reads nothing of its bridge's model, so any family serves.
        bridge = AutoBridge.from_hf_config(transformers.LlamaConfig(architectures=["LlamaForCausalLM"]))
    overrides = CPU_SETTINGS | ranks.settings() | precision(torch.float32)
    if hf and needs_own_code(transformers.AutoConfig.from_pretrained(hf)):
        overrides |= dict(hf_model_path=str(hf), trust_remote_code=True)
    return bridge.load_megatron_model(dist, mp_overrides=overrides, wrap_with_ddp=False)
