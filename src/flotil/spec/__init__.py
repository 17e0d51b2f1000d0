"""The Bundle file: its types, its reader and its JSON Schema."""
