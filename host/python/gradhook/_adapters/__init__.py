"""What the adapters for Accelerate, Lightning and Transformers share."""
