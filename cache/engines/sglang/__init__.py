"""`--engine sglang`: the verifier in SGLang, in a child process."""
