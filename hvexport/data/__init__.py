"""Reading images, image lists, tensors and labels. This also runs on a device, with only NumPy."""
