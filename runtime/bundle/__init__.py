"""Reading a bundle's folder, and noticing when it changes."""
