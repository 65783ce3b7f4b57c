"""The suite behind `make gpu` (docs/internals/gpu-tests.md). A group is a module with a `checks(device)`."""
