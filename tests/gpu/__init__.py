"""The suite behind `make gpu`, which docs/gpu.md describes. A group is a module with a `checks(device)`."""
