"""What users hold. These files join the layers below."""
