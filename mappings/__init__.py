"""Recipes that pin published selections, with their mappings and the bundled sample."""
