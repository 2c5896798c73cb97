"""What a model's inputs and outputs mean, and how its accuracy is measured."""
