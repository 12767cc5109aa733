"""Loading and augmenting images: from the rows of a batch plan to uint8 tensors on the device."""
