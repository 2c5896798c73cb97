"""Reading, downloading and loading weights."""
