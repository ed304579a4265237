"""Tables, figures and one page, built from stored runs alone."""
