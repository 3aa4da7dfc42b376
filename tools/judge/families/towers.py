"""Plain text models with towers for images or sound, and Ministral 3, which is the text model of one."""

import json
from pathlib import Path
from typing import Any

import torch
import transformers

from .dense import EXAONE, DenseMtp
from .recipe import Recipe, Tensors
from .sizes import MOE, VISION, VISION_TOKENS, Options, mrope

# The tests' sequences span several periods of the queries' scale.
MINISTRAL: Options = dict(
    head_dim=16,
    pad_token_id=None,
    rms_norm_eps=1e-5,
    rope_parameters=dict(
        rope_type="yarn",
        rope_theta=10000.0,
        factor=16.0,
        original_max_position_embeddings=16,
        mscale=1.0,
        mscale_all_dim=1.0,
        llama_4_scaling_beta=0.3,
    ),
)
ENCODER: Options = dict(
    num_hidden_layers=2,
    hidden_size=16,
    intermediate_size=36,
    num_attention_heads=2,
    image_size=24,
    patch_size=4,
)
AUDIO: Options = dict(
    d_model=24,
    encoder_layers=2,
    encoder_attention_heads=2,
    encoder_ffn_dim=40,
    num_mel_bins=20,
    max_source_positions=30,
)
SPECTROGRAM: Options = AUDIO | dict(downsample_hidden_size=6, conv_chunksize=500)
# Megatron-Bridge takes this base for the Omni models, whatever the config says.
OMNI_BASE: Options = dict(rope_theta=1e6)
AUDIO_TOKENS: Options = dict(audio_token_id=7, audio_start_token_id=8, audio_end_token_id=9)


def with_base(options: Options) -> Options:
    return dict(rope_parameters=options["rope_parameters"] | OMNI_BASE)


class Wrapper(Recipe):
    """LLaVA's form: a tower and a projector around a text model, whose type is the option `model_type`."""

    def nest(self, text: Options, vision: Options) -> Options:
        tied = text["tie_word_embeddings"]
        return dict(text_config=text, vision_config=vision, image_token_id=3, tie_word_embeddings=tied)


class Qwen2Vl(Recipe):
    def nest(self, text: Options, vision: Options) -> Options:
        """Its tower's `hidden_size` is that of what it hands to the text model."""
        nested = super().nest(text, vision)
        return nested | dict(vision_config=vision | dict(hidden_size=text["hidden_size"]))


class Exaone45(DenseMtp):
    def mtp(self, config: Any, tensors: Tensors) -> Tensors:
        return super().mtp(config, {name.replace(".language_model.", "."): t for name, t in tensors.items()})


class Hearing(Recipe):
    """`audio_config={...}` updates the audio tower's config, and `outer={...}` the outermost one."""

    def config(self, text: Options, towers: Options) -> Options:
        return dict(text_config=text, audio_token_index=7, **towers)

    def save_skeleton(self, family: str, options: Options, out: Path) -> Any:
        text = dict(options)
        outer = text.pop("outer", {})
        keys = [key for key in ("audio_config", "vision_config") if key in text]
        towers: Options = {key: self.options[key] | text.pop(key) for key in keys}
        config = transformers.AutoConfig.for_model(family, **self.config(text, towers) | outer)
        model = transformers.AutoModelForMultimodalLM.from_config(config, dtype=torch.bfloat16)
        model.save_pretrained(out)
        return config.get_text_config()


class Qwen2Audio(Hearing):
    def as_released(self, name: str, like: torch.Tensor, config: Any) -> Tensors:
        return {name.replace(".model.model.", ".model."): like}


class Omni(Hearing):
    """Without the parts that speak, unless `outer` asks for them."""

    def config(self, text: Options, towers: Options) -> Options:
        towers["audio_config"]["output_dim"] = text["hidden_size"]
        towers["vision_config"]["out_hidden_size"] = text["hidden_size"]
        thinker = VISION_TOKENS | AUDIO_TOKENS | towers
        thinker |= dict(text_config=text, tie_word_embeddings=text["tie_word_embeddings"])
        return dict(thinker_config=thinker, enable_audio_output=False)

    def save_skeleton(self, family: str, options: Options, out: Path) -> Any:
        config = super().save_skeleton(family, options, out)
        if family == "qwen2_5_omni":  # transformers loads it only with this file of voices.
            torch.save({}, out / "spk_dict.pt")
        return config


class Qwen3Asr(Hearing):
    """In the form of its first release, which transformers does not write."""

    def config(self, text: Options, towers: Options) -> Options:
        towers["audio_config"]["output_dim"] = text["hidden_size"]
        tied = text["tie_word_embeddings"]
        return dict(text_config=text, audio_token_id=7, tie_word_embeddings=tied, **towers)

    def save_skeleton(self, family: str, options: Options, out: Path) -> Any:
        text = super().save_skeleton(family, options, out)
        path = out / "config.json"
        saved = json.loads(path.read_text())
        thinker = {key: saved[key] for key in ("text_config", "audio_config", "audio_token_id", "dtype")}
        thinker["audio_config"]["model_type"] = "qwen3_asr_audio_encoder"
        rope = thinker["text_config"].pop("rope_parameters")
        thinker["text_config"] |= dict(rope_theta=rope.pop("rope_theta"), rope_scaling=rope)
        outer = {key: saved[key] for key in ("architectures", "model_type", "transformers_version")}
        path.write_text(json.dumps(outer | dict(thinker_config=thinker | dict(model_type=family)), indent=2))
        return text

    def as_released(self, name: str, like: torch.Tensor, config: Any) -> Tensors:
        name = name.removeprefix("model.").replace("language_model.", "model.")
        return {"thinker." + name.replace("multi_modal_projector.linear_", "audio_tower.proj"): like}


RECIPES = {
    "exaone4_5": Exaone45(
        EXAONE
        | dict(
            num_nextn_predict_layers=1,
            vision_config=VISION
            | dict(hidden_size=32, num_heads=4, num_key_value_heads=2, fullatt_block_indexes=[1]),
        )
    ),
    "glm4v": Recipe(
        mrope([1, 1, 0], partial_rotary_factor=0.5) | dict(vision_config=VISION | dict(image_size=20))
    ),
    "glm_ocr": Recipe(mrope([4, 2, 2]) | dict(head_dim=16, num_nextn_predict_layers=1, vision_config=VISION)),
    "internvl": Wrapper(dict(model_type="qwen2", vision_config=ENCODER | dict(attention_bias=True))),
    "ministral3": Recipe(MINISTRAL),
    "mistral3": Wrapper(MINISTRAL | dict(model_type="ministral3", vision_config=ENCODER)),
    "qwen2_5_omni": Omni(
        with_base(mrope([2, 1, 1]))
        | dict(audio_config=AUDIO, vision_config=VISION | dict(window_size=16, fullatt_block_indexes=[1]))
    ),
    "qwen2_audio": Qwen2Audio(dict(audio_config=AUDIO)),
    "qwen2_vl": Qwen2Vl(
        mrope([2, 1, 1])
        | dict(vision_config=dict(depth=2, embed_dim=16, mlp_ratio=2, num_heads=2, patch_size=4))
    ),
    "qwen3_asr": Qwen3Asr(
        mrope([4, 2, 2], mrope_interleaved=True) | dict(head_dim=16, audio_config=SPECTROGRAM)
    ),
    "qwen3_omni_moe": Omni(
        MOE
        | with_base(mrope([4, 2, 2], mrope_interleaved=True))
        | dict(
            head_dim=16,
            audio_config=SPECTROGRAM,
            vision_config=VISION | dict(depth=3, num_position_embeddings=25, deepstack_visual_indexes=[0, 1]),
        )
    ),
}
