"""Writing folders that are whole or unchanged, and noticing damage to them."""
