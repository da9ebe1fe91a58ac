"""Request records: their format, storage, redaction, replay and export."""
