"""The two families of hats: pointed value (Section 4.3) and address spike (Section 4.4)."""
