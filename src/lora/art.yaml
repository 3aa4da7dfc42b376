# The values of model_type for which zoo knows how ART's trainer lays out its factors, as of ART 0.5.23.

# As PEFT does.
plain: [llama, qwen2, qwen3, qwen3_moe]
# Within a KV group, the rows of q_proj are all queries and then all gates. An expert has one pair of
# factors for its gate and up projections.
gated: [qwen3_5, qwen3_5_text, qwen3_5_moe, qwen3_5_moe_text]

# The one value of art_lora_layout that zoo reads in a trainer's checkpoint.
layout: {expert: per_expert, qwen_parameterization: tied_v0}
