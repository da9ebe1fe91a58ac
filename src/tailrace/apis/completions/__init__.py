"""The Completions API: continues a raw prompt, with no chat template and no parser."""
