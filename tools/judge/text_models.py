"""Output layers for the text models that transformers has only within a multimodal one."""

from typing import Any

import torch
import transformers
from transformers.conversion_mapping import (
    get_checkpoint_conversion_mapping,
    register_checkpoint_conversion_mapping,
)
from transformers.modeling_outputs import CausalLMOutputWithPast
from transformers.models.muse_glimmer import modeling_muse_glimmer as muse
from transformers.models.step3p7 import modeling_step3p7 as step


def with_output_layer(name: str, base: Any, text_model: Any) -> Any:
    """A causal language model around one of transformers' text models, which its Auto class then knows."""

    def build(self: Any, config: Any) -> None:
        base.__init__(self, config)
        self.model = text_model(config)
        self.lm_head = torch.nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.post_init()

    def forward(self: Any, input_ids: Any, **options: Any) -> Any:
        logits = self.lm_head(self.model(input_ids=input_ids, **options).last_hidden_state)
        if cap := getattr(self.config, "final_logit_softcapping", None):
            logits = cap * torch.tanh(logits * self.config.output_multiplier / cap)
        return CausalLMOutputWithPast(logits=logits)

    config_class, tied = text_model.config_class, {"lm_head.weight": "model.embed_tokens.weight"}
    members = dict(__init__=build, forward=forward, config_class=config_class, _tied_weights_keys=tied)
    model = type(name, (base,), members | dict(__module__=__name__))
    # `register` passes over transformers' own config classes.
    transformers.AutoModelForCausalLM._model_mapping._extra_content[config_class] = model
    return model


with_output_layer("MuseGlimmerForCausalLM", muse.MuseGlimmerPreTrainedModel, muse.MuseGlimmerTextModel)
Step3p5ForCausalLM = with_output_layer(
    "Step3p5ForCausalLM", step.Step3p7PreTrainedModel, step.Step3p7TextModel
)
# The experts are renamed and fused as they are loaded, as in the multimodal model.
_OF_LAYERS = [
    rule
    for rule in get_checkpoint_conversion_mapping("step3p7")
    if any(word in rule.source_patterns[0] for word in ("moe", "share_expert"))
]
register_checkpoint_conversion_mapping("Step3p5ForCausalLM", _OF_LAYERS, overwrite=True)
