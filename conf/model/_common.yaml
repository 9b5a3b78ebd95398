path: null                # a hub name, folder or config.json, in place of the preset
weights: pretrained       # engine: or random, which needs no download
tokenizer: null           # for text prompts; null is the model's own
max_context_tokens: null  # as vLLM's --max-model-len: longer requests are rejected; null is the model's own
quantization: null        # simulator: none, fp8, fp8_block, int4, nvfp4 or mxfp4; null is what the checkpoint declares
