"""A bundle's history on one cluster: its records, its stored manifests, and going back."""
