"""`select` and `reproduce`: files of conversations, and the recipes that pin them."""
