"""Text models within wrappers: nested configs, towers for sound, and parts that no trainer holds."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file

from support import (
    assert_same,
    bridge_judge,
    copy_of,
    dist_metadata,
    judge,
    read_dist,
    read_hf,
    refused,
    tiny,
    write_hf,
    zoo,
    zoo_json,
)
from test_families import config_of, digest, to_hf, write_hollow
from test_forward import TOKENS, TOLERANCE, error, load, reference
from test_release_forms import with_config
from verifying import to_dist, verify

TIED = dict(tie_word_embeddings=True)
WINDOW = dict(use_sliding_window=True, sliding_window=5, max_window_layers=2)
OTHER_SIZES = dict(
    hidden_size=96, num_attention_heads=12, num_key_value_heads=4, num_hidden_layers=3, intermediate_size=56
)
PLAIN_ROPE = dict(rope_type="default", rope_theta=5000.0)
MISTRAL = dict(model_type="mistral", rope_parameters=PLAIN_ROPE, sliding_window=None)
OTHER_TOWER = dict(hidden_size=24, num_heads=3, depth=1, spatial_merge_size=3, temporal_patch_size=1)
OTHER_SOUND = dict(d_model=16, encoder_layers=3, num_mel_bins=33)
VARIANTS = {
    "exaone4_5": OTHER_SIZES
    | TIED
    | dict(
        sliding_window=None, layer_types=["full_attention"] * 3, vision_config=OTHER_TOWER | dict(num_heads=4)
    ),
    "glm4v": OTHER_SIZES | TIED | dict(vision_config=OTHER_TOWER | dict(attention_bias=True)),
    "glm_ocr": OTHER_SIZES | dict(vision_config=OTHER_TOWER | dict(attention_bias=False)),
    "internvl with a Qwen3": OTHER_SIZES
    | TIED
    | dict(
        model_type="qwen3",
        head_dim=16,
        vision_config=dict(
            norm_type="rms_norm",
            use_qk_norm=True,
            use_mean_pooling=False,
            use_mask_token=True,
            attention_bias=False,
            image_size=[24, 16],
        ),
    ),
    "ministral3": OTHER_SIZES | TIED | dict(sliding_window=5),
    "mistral3 with a Mistral": OTHER_SIZES | MISTRAL,
    # Only Ministral 3 scales its queries, and neither of the two reads layer_types here.
    "mistral3 with keys that Mistral passes over": MISTRAL
    | dict(
        sliding_window=5,
        layer_types=["full_attention", "sliding_attention"] * 2,
        rope_parameters=PLAIN_ROPE | dict(llama_4_scaling_beta=0.3, original_max_position_embeddings=16),
    ),
    "mistral3 tied": TIED,
    "qwen2_5_omni": OTHER_SIZES | WINDOW | TIED | dict(audio_config=OTHER_SOUND, vision_config=OTHER_TOWER),
    "qwen2_audio": OTHER_SIZES | WINDOW | dict(audio_config=OTHER_SOUND),
    "qwen2_vl": OTHER_SIZES | WINDOW | TIED | dict(vision_config=dict(mlp_ratio=3, spatial_merge_size=1)),
    "qwen3_asr": OTHER_SIZES | TIED | dict(audio_config=OTHER_SOUND),
    "qwen3_omni_moe": OTHER_SIZES
    | dict(norm_topk_prob=False, mlp_only_layers=[1], sliding_window=5, audio_config=OTHER_SOUND),
}


def logits(model, tmp_path):
    out = tmp_path / "logits.safetensors"
    zoo("forward", model, "--tokens", ",".join(map(str, TOKENS)), "--device=cpu", "--out", out)
    return load_file(out)["logits"].clone()


def assert_goes_everywhere(hf, expected, tmp_path):
    """Both passes give `expected`, with and without the towers, and each layout comes back."""
    assert error(logits(hf, tmp_path), expected) <= TOLERANCE
    for index, options in enumerate([[], ["--format=legacy", "--tp=2", "--pp=2"], ["--text-only"]]):
        dist = to_dist(hf, tmp_path / f"dist{index}", *options)
        assert error(logits(dist, tmp_path), expected) <= TOLERANCE
        origin = ["--origin", hf, "--add-missing"] * ("--text-only" in options)
        assert_same(to_hf(dist, tmp_path / f"back{index}", *origin), read_hf(hf))


@pytest.mark.parametrize("name", VARIANTS)
def test_other_sizes_and_switches(name, tmp_path):
    hf = tiny(name.split()[0], **VARIANTS[name])
    assert_goes_everywhere(hf, reference(hf), tmp_path)


@pytest.mark.parametrize("names", ["saved", "in memory"])
@pytest.mark.parametrize("family", ["internvl", "mistral3", "qwen2_audio", "qwen2_vl", "qwen3_asr"])
def test_transformers_own_names_are_the_same_model(family, names, tmp_path):
    model, hf = load(tiny(family)).bfloat16(), tmp_path / "hf"
    model.save_pretrained(hf)
    if names == "in memory":
        write_hf(hf, model.state_dict())
    assert_goes_everywhere(hf, reference(tiny(family)), tmp_path)
    assert_same(read_dist(tmp_path / "dist0")[0], read_dist(to_dist(tiny(family), tmp_path / "released"))[0])


@pytest.mark.parametrize("strength", [0.1, 0])
def test_the_scale_of_queries_moves_the_logits_and_is_compared(strength, tmp_path):
    hf = copy_of(tiny("ministral3"), tmp_path / "hf")
    with_config(hf, lambda config: config["rope_parameters"].update(llama_4_scaling_beta=strength))
    assert error(reference(hf), reference(tiny("ministral3"))) > 100 * TOLERANCE
    assert error(logits(hf, tmp_path), reference(hf)) <= TOLERANCE
    assert "query_scale_by_position" in str(verify(tiny("ministral3"), hf, passes=False)["settings"])


def test_megatron_lm_is_said_to_lack_the_scale_of_queries(tmp_path):
    assert "differs after 16 tokens" in str(zoo_json("args", tiny("ministral3"))["notes"])
    account = zoo_json("convert", "hf-to-dist", tiny("mistral3"), tmp_path / "out", "--trainer=bridge")
    assert "differs after" not in str(account["notes"])


@pytest.mark.parametrize("family", ["mistral3", "qwen2_audio"])
def test_a_text_model_of_another_type_is_refused(family, tmp_path):
    hf, out = copy_of(tiny(family), tmp_path / "hf"), tmp_path / "out"
    with_config(hf, lambda config: config["text_config"].update(model_type="gemma"))
    refused("convert", "hf-to-dist", hf, out, output=out, saying="of type gemma")
    refused("forward", hf, "--tokens", "1,2", "--out", out, output=out, saying='model_type = "gemma"')


def test_ministrals_fp8_is_sound_and_converts_as_its_values(tmp_path):
    """As released: one scale for each matrix and one for its inputs, under names of their own."""
    plain = read_hf(tiny("mistral3"))
    codes = dict(plain)
    for index, name in enumerate(name for name in codes.copy() if "model.layers" in name and "_proj" in name):
        scale = torch.tensor(2.0 ** -(5 + index % 3)).bfloat16()
        codes[name] = (plain[name] / scale).to(torch.float8_e4m3fn)
        plain[name] = codes[name].bfloat16() * scale
        codes |= {f"{name}_scale_inv": scale, name.replace("weight", "activation_scale"): scale * 4}
    block = dict(
        quant_method="fp8",
        activation_scheme="static",
        weight_block_size=None,
        dequantize=False,
        modules_to_not_convert=["model.vision_tower", "model.multi_modal_projector", "lm_head"],
    )
    release = write_hf(copy_of(tiny("mistral3"), tmp_path / "release", quantization_config=block), codes)
    plain = write_hf(copy_of(tiny("mistral3"), tmp_path / "plain"), plain)
    verify(release, "--strict")
    dist = to_dist(release, tmp_path / "dist", "--trainer=bridge")
    assert_same(read_dist(dist)[0], read_dist(to_dist(plain, tmp_path / "expected"))[0])
    assert error(logits(release, tmp_path), reference(plain)) <= TOLERANCE
    assert "quant_method" not in (dist / "iter_0000000/run_config.yaml").read_text()


def test_a_model_that_only_hears_is_a_plain_gpt_without_its_tower(tmp_path):
    hf, out = tiny("qwen3_asr"), tmp_path / "out"
    whole = to_dist(hf, tmp_path / "whole")
    assert all(key.startswith("thinker.") for key in dist_metadata(whole))
    assert "the audio section" in [entry["what"] for entry in verify(hf, whole)["not_proved"]]
    flags = zoo("args", hf).stdout.replace("\\", " ").split()
    text = to_dist(hf, tmp_path / "text", "--", *flags)
    assert all(key.startswith(("embedding.", "decoder.", "output_layer.")) for key in dist_metadata(text))
    refused("convert", "dist-to-hf", text, out, output=out, saying=["audio section", "--add-missing"])


@pytest.mark.parametrize(
    ("family", "outer", "text"),
    [
        ("exaone4_5", {}, dict(model_type="exaone4_5_text", mtp_share_layers=True)),
        ("qwen2_5_omni", dict(architectures=["Qwen2_5OmniModel"]), dict(init_std=0.02)),
        ("qwen3_omni_moe", {}, dict(shared_expert_intermediate_size=0, use_qk_norm=True)),
    ],
    ids=["a shared MTP layer", "a class that ends as a backbone's", "keys of the talker"],
)
def test_what_only_the_releases_state(family, outer, text, tmp_path):
    hf = copy_of(tiny(family), tmp_path / "hf", **outer)
    with_config(hf, lambda config: config.get("thinker_config", config)["text_config"].update(text))
    assert zoo_json("args", hf)["warnings"] == []
    dist = to_dist(hf, tmp_path / "dist", "--trainer=bridge")
    assert error(logits(dist, tmp_path), reference(tiny(family))) <= TOLERANCE
    assert_same(to_hf(dist, tmp_path / "back"), read_hf(hf))


def test_the_audio_towers_settings_are_compared(tmp_path):
    hf = copy_of(tiny("qwen3_omni_moe"), tmp_path / "hf")
    with_config(hf, lambda config: config["thinker_config"]["audio_config"].update(n_window=7))
    assert "n_window" in str(verify(tiny("qwen3_omni_moe"), hf, passes=False)["settings"])


def test_a_thinkers_config_is_checked_and_changed_where_it_stands(tmp_path):
    hf = copy_of(tiny("qwen2_5_omni"), tmp_path / "hf")
    dist = to_dist(hf, tmp_path / "dist", "--format=legacy")  # It has rows of padding to keep.
    zoo("convert", "dist-to-hf", dist, tmp_path / "out", "--vocab-size", 210, "--dtype=f32")
    thinker = config_of(tmp_path / "out")["thinker_config"]
    assert (thinker["text_config"]["vocab_size"], thinker["text_config"]["dtype"]) == (210, "float32")
    with_config(hf, lambda config: config["thinker_config"]["text_config"].update(novel_scale=3))
    assert "novel_scale" in str(zoo_json("args", hf)["warnings"])


SMALL = dict(hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2)
SPEAKER = SMALL | dict(num_key_value_heads=2, head_dim=8, vocab_size=32)
SPEECH = {
    "qwen2_5_omni": dict(
        talker_config=SPEAKER | dict(embedding_size=48),
        token2wav_config=dict(
            dit_config=dict(
                hidden_size=16,
                num_hidden_layers=1,
                num_attention_heads=2,
                head_dim=8,
                emb_dim=8,
                num_embeds=8,
                enc_channels=[8] * 4 + [24],
            ),
            bigvgan_config=dict(upsample_initial_channel=64),
        ),
    ),
    "qwen3_omni_moe": dict(
        talker_config=dict(
            code_predictor_config=SPEAKER | dict(num_code_groups=2),
            text_config=SPEAKER
            | dict(num_experts=2, num_experts_per_tok=1, moe_intermediate_size=8)
            | dict(shared_expert_intermediate_size=8),
            thinker_hidden_size=48,
            spatial_merge_size=2,
        ),
        code2wav_config=SMALL | dict(num_key_value_heads=2, codebook_size=8, decoder_dim=32),
    ),
}


@pytest.mark.parametrize("family", SPEECH)
def test_the_parts_that_speak_are_listed_and_come_back_from_the_origin(family, tmp_path):
    hf = tiny(family, outer=SPEECH[family] | dict(enable_audio_output=True))
    dist, out = tmp_path / "dist", tmp_path / "out"
    speech = sorted(name for name in read_hf(hf) if not name.startswith("thinker."))
    assert len({name.split(".")[0] for name in speech}) == 2
    assert sorted(zoo_json("convert", "hf-to-dist", hf, dist, "--trainer=bridge")["left_out"]) == speech
    assert error(logits(hf, tmp_path), reference(hf)) <= TOLERANCE
    assert verify(hf, dist)["absent_sections"] == [{"section": "speech", "absent_from": "B"}]

    export = ["convert", "dist-to-hf", dist, out, "--origin", hf]
    refused(*export, output=out, saying=["speech section", "--add-missing"])
    assert sorted(zoo_json(*export, "--add-missing")["added"]) == speech
    assert_same(read_hf(out), read_hf(hf))
    assert digest(out) == digest(hf)

    changed = read_hf(hf) | {speech[0]: read_hf(hf)[speech[0]] + 1}
    assert speech[0] in str(verify(hf, write_hf(out, changed), passes=False)["weights"]["differing"])

    zoo("quantize", hf, tmp_path / "fp8", "--fp8")
    quantized = read_hf(tmp_path / "fp8")
    assert_same(*({name: each[name] for name in speech} for each in (quantized, read_hf(hf))))
    assert "talker." in json.dumps(config_of(tmp_path / "fp8")["quantization_config"])


@pytest.mark.slow
def test_bridge_builds_a_mistral_text_model_from_the_run_config(bridge, tmp_path):
    """Bridge's import needs two keys that such a config lacks, so the judge's copy gets them."""
    hf = tiny("mistral3", **MISTRAL)
    keys = dict(llama_4_scaling_beta=0.0, original_max_position_embeddings=256)
    readable = copy_of(hf, tmp_path / "hf")
    with_config(readable, lambda config: config["text_config"]["rope_parameters"].update(keys))
    dist = to_dist(hf, tmp_path / "dist", "--trainer=bridge")
    assert "logits agree" in bridge_judge(bridge, "autoload", dist, "--hf", readable)


@pytest.mark.slow
def test_bridge_scales_the_queries_as_the_run_config_says(bridge, tmp_path):
    dist = to_dist(tiny("mistral3"), tmp_path / "dist", "--trainer=bridge")
    assert "logits agree" in bridge_judge(bridge, "autoload", dist, "--hf", tiny("mistral3"))


@pytest.mark.slow
def test_bridge_builds_transformers_form_of_qwen3_asr_from_the_run_config(bridge, tmp_path):
    load(tiny("qwen3_asr")).bfloat16().save_pretrained(tmp_path / "hf")
    dist = to_dist(tmp_path / "hf", tmp_path / "dist", "--trainer=bridge")
    assert "logits agree" in bridge_judge(bridge, "autoload", dist, "--hf", tiny("qwen3_asr"))


@pytest.mark.slow
def test_megatron_sees_glms_norms_in_each_others_place(tmp_path):
    tensors = read_hf(tiny("glm4v"))
    a, b = (f"model.language_model.layers.1.post_{block}_layernorm.weight" for block in ("self_attn", "mlp"))
    swapped = write_hf(copy_of(tiny("glm4v"), tmp_path / "hf"), tensors | {a: tensors[b], b: tensors[a]})
    assert "relative_error" in judge(tiny("glm4v"), to_dist(swapped, tmp_path / "dist"), passes=False)


def assert_plans(config, tmp_path):
    """From the shapes that transformers gives the config's model."""
    with torch.device("meta"):
        settings = transformers.AutoConfig.for_model(**json.loads(json.dumps(config)))
        model = transformers.AutoModelForMultimodalLM.from_config(settings)
    write_hollow(tmp_path / "hf", config, {name: tensor.shape for name, tensor in model.state_dict().items()})
    assert zoo_json("args", tmp_path / "hf")["warnings"] == []
    to_dist(tmp_path / "hf", tmp_path / "out", "--dry-run", "--tp=2")


def test_the_published_qwen2_vl_plans(published_configs, tmp_path):
    assert_plans(json.loads((published_configs / "more" / "ome.qwen2_vl_2b.json").read_text()), tmp_path)


@pytest.mark.parametrize(
    "family",
    ["exaone4_5", "glm4v", "glm_ocr", "internvl", "mistral3", "qwen2_5_omni", "qwen2_audio", "qwen3_asr"],
)
def test_transformers_full_size_plans(family, tmp_path):
    assert_plans(json.loads(transformers.AutoConfig.for_model(family).to_json_string()), tmp_path)
