"""The built-in dialect definitions, their registry, and the writer that serializes a reply in a dialect."""
