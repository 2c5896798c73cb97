"""The options that the CLI, the API and recipes share."""
