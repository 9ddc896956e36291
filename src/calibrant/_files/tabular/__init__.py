"""Tables in any format, read as batches of rows."""
