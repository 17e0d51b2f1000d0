"""`flotil demo`: the real commands, on real clusters, with every step checked."""
