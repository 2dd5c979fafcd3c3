"""A verdict on each checkable statement of the paper, computed from evidence."""
