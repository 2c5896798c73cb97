"""Export regression tests: `hvexport check`."""
