"""Reading, loading and verifying a bundle."""
