"""Reading and writing files of predictions."""
