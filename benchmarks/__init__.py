"""Each benchmark times ampexplore and its baseline in turns, in one run, and prints their ratio."""
