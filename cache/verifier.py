"""What a cache keeps of its verifier, so that training and export never load the model."""
