"""One cell's work: prepare, train, explain, compare, store."""
