"""One module per schema version. A released revision is never edited."""
