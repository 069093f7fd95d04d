"""Which rows make up a mix: --where, --exclude and --weights."""
