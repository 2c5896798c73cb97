"""What each target accepts, and how to lower and compile a graph for it."""
