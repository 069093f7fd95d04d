"""Where rows come from, and the order that they come in."""
