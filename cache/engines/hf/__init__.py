"""`--engine torch`: the verifier in transformers, in this process."""
