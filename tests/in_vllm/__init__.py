from tests.in_vllm import fake_gpu  # noqa: F401 (it must come before the rest of vLLM)
