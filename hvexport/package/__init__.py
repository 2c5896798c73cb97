"""`package`: one candidate of a bundle, as a C++ project or a model repository."""
