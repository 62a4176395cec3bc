"""Which stages a target needs, and where each is stored. Like `config`, it imports no torch or pandas."""
