"""Text, tables, DOT, the widget and the report, all drawn from the plain data."""
