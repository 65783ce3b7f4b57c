"""Works out what a call is made of, from the form of its arguments."""
