# How the code of each model type builds its vision tower. The fields are those of `Design` in design.rs.
# The passes judge the mappings, so take these from transformers' and the trainers' source, not from a mapping.
#
# Names lack a leading `model.`, and lie under `root` unless they start with a slash. `a|b` is either.
# Where a setting is not a value, it is a key of config.json, and `defaults` has what transformers assumes.
# `like` starts from another entry. Each of `also` changes the entry into another form that transformers
# reads, and each of `megatron` into one that a trainer stores. The first form whose blocks exist is taken.

qwen2_vl:
  pixels: cells
  cell: vision_config.spatial_merge_size
  root: visual
  embedding: [linear: patch_embed.proj]
  blocks:
    list: blocks
    depth: vision_config.depth
    norm: layer
    epsilon: 1e-6
    norms: [norm1, norm2]
    heads: vision_config.num_heads|vision_config.num_attention_heads
    qkv: [attn.qkv]
    rope: {axes: height_then_width, base: &base vision_config.rope_parameters.rope_theta|vision_config.rope_theta}
    output: attn.proj
    up: [mlp.fc1]
    activation: vision_config.hidden_act
    down: mlp.fc2
  projector:
    - norm: [layer, merger.ln_q, 1e-6]
    - merge
    - linear: merger.mlp.0
    - activation: gelu
    - linear: merger.mlp.2
  prompt: {image_token: image_token_id, mrope: runs, token_types: mm_token_type_ids}
  defaults:
    image_token_id: 151655
    rope_parameters: {mrope_section: [16, 24, 24]}
    vision_config: {depth: 32, num_heads: 16, spatial_merge_size: 2, hidden_act: quick_gelu,
      rope_parameters: {rope_theta: 10000}}
  megatron: [root: visual.visual|visual]

qwen2_5_vl:
  like: qwen2_vl
  blocks:
    norm: rms
    up: [mlp.gate_proj, mlp.up_proj]
    down: mlp.down_proj
    windows:
      {pixels: vision_config.window_size, patch: vision_config.patch_size, except: vision_config.fullatt_block_indexes}
  projector:
    - norm: [rms, merger.ln_q, 1e-6]
    - merge
    - linear: merger.mlp.0
    - activation: gelu
    - linear: merger.mlp.2
  defaults:
    vision_config: {hidden_act: silu, window_size: 112, patch_size: 14, fullatt_block_indexes: [7, 15, 23, 31]}

qwen3_5:
  like: qwen2_vl
  embedding:
    - linear: patch_embed.proj
    - positions: [pos_embed.weight, bilinear]
  blocks: {up: [mlp.linear_fc1], down: mlp.linear_fc2}
  projector:
    - norm: [layer, merger.norm, 1e-6]
    - merge
    - linear: merger.linear_fc1
    - activation: gelu
    - linear: merger.linear_fc2
  prompt: {mrope: interleaved}
  defaults:
    image_token_id: 248056
    rope_parameters: {mrope_section: [11, 11, 10]}
    vision_config: {depth: 27, hidden_act: gelu_pytorch_tanh}
  megatron:
    # Megatron-Bridge builds it of Megatron's modules, and fixes the activation and the base.
    - root: vision_model
      blocks: &bridge_blocks
        list: decoder.layers
        norms: [self_attention.linear_qkv.layer_norm_, mlp.linear_fc1.layer_norm_]
        qkv: [self_attention.linear_qkv]
        qkv_by_head: true
        rope: {base: 10000}
        output: self_attention.linear_proj
        activation: gelu_tanh
      projector: &bridge_merger
        - norm: [layer, merger.patch_norm, 1e-6]
        - merge
        - linear: merger.linear_fc1
        - activation: gelu
        - linear: merger.linear_fc2
    # slime keeps transformers' modules.
    - root: visual|vision_model

qwen3_5_moe: {like: qwen3_5}
qwen4: {like: qwen3_5}
qwen4_exp: {like: qwen3_5}
qwen4_moe: {like: qwen3_5}

qwen3_vl:
  like: qwen3_5
  deepstack:
    after: vision_config.deepstack_visual_indexes
    list: deepstack_merger_list
    steps: [merge, norm: [layer, norm, 1e-6], linear: linear_fc1, activation: gelu, linear: linear_fc2]
  defaults:
    image_token_id: 151655
    rope_parameters: {mrope_section: [24, 20, 20]}
    vision_config: {deepstack_visual_indexes: [8, 16, 24]}
  megatron:
    - root: vision_model
      blocks: *bridge_blocks
      projector: *bridge_merger
      deepstack:
        list: decoder.deepstack_merger_list
        steps: [merge, norm: [layer, patch_norm, 1e-6], linear: linear_fc1, activation: gelu, linear: linear_fc2]
    - root: visual|vision_model

qwen3_vl_moe: {like: qwen3_vl}

glm4v:
  like: qwen2_vl
  embedding:
    - linear: patch_embed.proj
    - norm: [rms, post_conv_layernorm, vision_config.rms_norm_eps]
    - positions: [embeddings.position_embedding.weight, bicubic]
  blocks: {norm: rms, epsilon: vision_config.rms_norm_eps, up: [mlp.gate_proj, mlp.up_proj], down: mlp.down_proj}
  projector:
    - norm: [rms, post_layernorm, vision_config.rms_norm_eps]
    - merge
    - linear_by_channel: downsample
    - linear: merger.proj
    - norm: [layer, merger.post_projection_norm, 1e-5]
    - activation: gelu
    - gated: [merger.gate_proj, merger.up_proj, vision_config.hidden_act]
    - linear: merger.down_proj
  defaults:
    image_token_id: 151343
    rope_parameters: {mrope_section: [8, 12, 12]}
    vision_config: {depth: 24, num_heads: 12, hidden_act: silu, rms_norm_eps: 1e-5}

glm4v_moe: {like: glm4v, defaults: {image_token_id: 151363}}

glm_ocr:
  like: glm4v
  embedding: [linear: patch_embed.proj]
  blocks: {head_norms: [attn.q_norm, attn.k_norm]}
  defaults: {image_token_id: 59280, vision_config: {num_heads: 16}}

gemma3:
  pixels: squares
  tokens_per_image: mm_tokens_per_image
  root: vision_tower.vision_model|vision_tower
  embedding:
    - linear: embeddings.patch_embedding
    - positions: [embeddings.position_embedding.weight, exact]
  blocks:
    list: encoder.layers
    depth: vision_config.num_hidden_layers
    norm: layer
    epsilon: vision_config.layer_norm_eps
    norms: [layer_norm1, layer_norm2]
    heads: vision_config.num_attention_heads
    qkv: [self_attn.q_proj, self_attn.k_proj, self_attn.v_proj]
    output: self_attn.out_proj
    up: [mlp.fc1]
    activation: vision_config.hidden_act
    down: mlp.fc2
  projector:
    - norm: [layer, post_layernorm, vision_config.layer_norm_eps]
    - pool
    - norm: [zero_centred, /multi_modal_projector.mm_soft_emb_norm, vision_config.layer_norm_eps]
    - transposed: /multi_modal_projector.mm_input_projection_weight
  unused: [head]
  prompt: {image_token: image_token_index|image_token_id, token_types: token_type_ids, bidirectional: always}
  defaults:
    image_token_index: 262144
    mm_tokens_per_image: 256
    vision_config: {num_hidden_layers: 12, num_attention_heads: 12, layer_norm_eps: 1e-6, hidden_act: gelu_pytorch_tanh}
  megatron:
    - projector:
        - norm: [layer, post_layernorm, vision_config.layer_norm_eps]
        - pool
        - norm: [zero_centred, /multi_modal_projector.mm_soft_embed_norm, 1e-6]
        - linear: /multi_modal_projector.proj

gemma4:
  pixels: placed
  cell: vision_config.pooling_kernel_size
  root: vision_tower
  embedding:
    - centre_pixels
    - linear: patch_embedder.input_proj
    - positions_by_axis: [patch_embedder.position_embedding_table, 0]
  blocks:
    list: encoder.layers
    depth: vision_config.num_hidden_layers
    norm: rms
    epsilon: vision_config.rms_norm_eps
    norms: [input_layernorm, pre_feedforward_layernorm]
    norms_after: [post_attention_layernorm, post_feedforward_layernorm]
    heads: vision_config.num_attention_heads
    key_heads: vision_config.num_key_value_heads
    qkv: [self_attn.q_proj, self_attn.k_proj, self_attn.v_proj]
    head_norms: [self_attn.q_norm, self_attn.k_norm]
    normalised_values: true
    unscaled_scores: true
    rope: {axes: half_a_head_each, base: *base}
    output: self_attn.o_proj
    up: [mlp.gate_proj, mlp.up_proj]
    activation: vision_config.hidden_activation
    down: mlp.down_proj
  projector:
    - pool
    - times_root_of_width
    - standardise: [std_bias, std_scale, vision_config.standardize]
    - weightless_norm: vision_config.rms_norm_eps
    - linear: /embed_vision.embedding_projection
  prompt:
    {image_token: image_token_id, filler: text_config.pad_token_id, token_types: mm_token_type_ids,
     bidirectional: with_window, bidirectional_if: use_bidirectional_attention}
  defaults:
    image_token_id: 258880
    text_config: {pad_token_id: 0}
    vision_config: {num_hidden_layers: 16, num_attention_heads: 12, num_key_value_heads: 12, rms_norm_eps: 1e-6,
      pooling_kernel_size: 3, standardize: false, hidden_activation: gelu_pytorch_tanh,
      rope_parameters: {rope_theta: 100}}
  megatron: [{}]

gemma4_unified:
  pixels: placed
  root: vision_embedder|embed_vision
  embedding:
    - norm: [layer, patch_ln1, 1e-5]
    - linear: patch_dense
    - norm: [layer, patch_ln2, 1e-5]
    - positions_by_axis: [pos_embedding, 1]
    - norm: [layer, pos_norm, 1e-5]
  projector:
    - weightless_norm: vision_config.rms_norm_eps
    - linear: /embed_vision.embedding_projection|multimodal_embedder.embedding_projection
  prompt:
    {image_token: image_token_id, filler: text_config.pad_token_id, token_types: mm_token_type_ids,
     bidirectional: unbounded, bidirectional_if: use_bidirectional_attention}
  defaults:
    image_token_id: 258880
    use_bidirectional_attention: vision
    text_config: {pad_token_id: 0}
    vision_config: {rms_norm_eps: 1e-6}
  megatron: [root: embed_vision]

# As the release names it.
kimi_k25:
  pixels: rows
  cell: vision_config.merge_kernel_size
  root: vision_tower
  embedding:
    - linear: patch_embed.proj|encoder.patch_embed.proj
    - positions: [patch_embed.pos_emb.weight|patch_embed.pos_emb.position_embeddings, bicubic]
  blocks:
    list: encoder.blocks
    depth: vision_config.vt_num_hidden_layers|vision_config.num_hidden_layers
    norm: layer
    epsilon: 1e-5
    norms: [norm0, norm1]
    heads: vision_config.vt_num_attention_heads|vision_config.num_attention_heads
    qkv: [wqkv]
    rope: {axes: alternating_axes, base: *base, interleaved: true}
    output: wo
    up: [mlp.fc0]
    activation: vision_config.hidden_act
    down: mlp.fc1
  projector:
    - norm: [layer, encoder.final_layernorm|final_layernorm, 1e-5]
    - norm: [layer, /mm_projector.pre_norm, projection_layer_norm_eps|vision_config.projector_ln_eps]
    - merge
    - linear: /mm_projector.proj.0|/mm_projector.in_proj
    - activation: gelu
    - linear: /mm_projector.proj.2|/mm_projector.out_proj
  only:
    vision_config.merge_type: [sd2_tpool]
    vision_config.mm_projector_type: [patchmerger]
    vision_config.pos_emb_type: [divided_fixed]
    vision_config.pos_emb_interpolation_mode: [bicubic]
    vision_config.projector_hidden_act: [gelu]
  prompt: {image_token: media_placeholder_token_id|image_token_id, token_types: mm_token_type_ids}
  defaults:
    image_token_id: 163605
    projection_layer_norm_eps: 1e-5
    vision_config: {num_hidden_layers: 27, num_attention_heads: 16, merge_kernel_size: [2, 2],
      hidden_act: gelu_pytorch_tanh, rope_parameters: {rope_theta: 10000}}
  also:
    - blocks: {list: blocks, norms: [norm1, norm2], output: attn.proj, up: [mlp.fc1], down: mlp.fc2}
    - blocks: {list: layers, norms: [norm1, norm2], output: attn.proj, up: [mlp.fc1], down: mlp.fc2,
        qkv: [attn.q_proj, attn.k_proj, attn.v_proj], rope: {interleaved: false}}
  megatron: [{}]

mistral3:
  pixels: padded
  cell: spatial_merge_size
  root: vision_tower
  embedding:
    - linear: patch_conv
    - norm: [rms, ln_pre, 1e-5]
  blocks:
    list: transformer.layers
    depth: vision_config.num_hidden_layers
    norm: rms
    epsilon: 1e-5
    norms: [attention_norm, ffn_norm]
    heads: vision_config.num_attention_heads
    qkv: [attention.q_proj, attention.k_proj, attention.v_proj]
    rope: {axes: alternating_frequencies, base: *base}
    output: attention.o_proj
    up: [feed_forward.gate_proj, feed_forward.up_proj]
    activation: vision_config.hidden_act
    down: feed_forward.down_proj
  feature_layer: vision_feature_layer
  projector:
    - norm: [rms, /multi_modal_projector.norm, rms_norm_eps]
    - merge
    - linear_by_channel: /multi_modal_projector.patch_merger.merging_layer
    - linear: /multi_modal_projector.linear_1
    - activation: projector_hidden_act
    - linear: /multi_modal_projector.linear_2
  prompt: {image_token: image_token_index|image_token_id, token_types: mm_token_type_ids}
  defaults:
    image_token_index: 10
    spatial_merge_size: 2
    vision_feature_layer: -1
    projector_hidden_act: gelu
    vision_config: {num_hidden_layers: 24, num_attention_heads: 16, hidden_act: gelu,
      rope_parameters: {rope_theta: 10000}}
  megatron: [{}]
