"""`hf:NAME` and `hf:FOLDER`. transformers is an extra and slow to import, so is imported on use."""
