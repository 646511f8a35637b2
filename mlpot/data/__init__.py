"""Reading labelled structures."""
