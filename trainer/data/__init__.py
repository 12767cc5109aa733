"""Loading and augmenting images: turns the image indices of each batch into uint8 tensors on the device."""
