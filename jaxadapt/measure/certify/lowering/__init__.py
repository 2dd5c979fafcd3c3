"""From a jaxpr to a tape of operations on enclosures."""
