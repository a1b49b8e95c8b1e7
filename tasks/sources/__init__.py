"""`seqio.DataSource`s that read the user's files in chunks."""
