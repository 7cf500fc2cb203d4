"""Try alternative plans, and keep the cheapest."""
