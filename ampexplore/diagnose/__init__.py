"""Measures what half precision costs, and runs chosen calls in float32."""
