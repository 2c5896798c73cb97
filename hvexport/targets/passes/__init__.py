"""The lowering passes that several targets share."""
