"""Images, lists, tensors and labels. It runs on a device too, with NumPy alone."""
