"""The cubical path (Section 4.2): adaptivity helps, with or without a weight budget."""
