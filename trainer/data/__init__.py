"""From rows of the plan to uint8 batches on the device."""
