"""What each target accepts, and how to lower a graph for it."""
