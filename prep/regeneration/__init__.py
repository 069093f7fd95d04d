"""Replaces a data set's answers with the verifier's own."""
