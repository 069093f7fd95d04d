"""Chat templates: rendering them as a server does, and finding the answers in what they write."""
