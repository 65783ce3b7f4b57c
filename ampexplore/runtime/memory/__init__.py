"""Moves tensors between a device and the host, so that reruns fit on a card that the step itself nearly fills."""
