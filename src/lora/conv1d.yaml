# The values of model_type whose projections are transformers' Conv1D, which stores [in, out]. PEFT saves
# fan_in_fan_out as it was for the last module that it wrapped, so with a targeted head it is false even for these.
[gpt2, openai-gpt, imagegpt]
