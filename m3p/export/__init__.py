"""Writing a model out, for m3p or for other libraries."""
