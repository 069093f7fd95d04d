"""`--engine vllm`: the verifier in vLLM, in a child process."""
