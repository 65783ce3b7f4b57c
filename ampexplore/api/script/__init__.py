"""The jobs of `ampexplore run`: one records a chosen step of a script, and one watches all its steps."""
