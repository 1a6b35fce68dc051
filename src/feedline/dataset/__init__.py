"""The immutable recipe, its operations, and the `Source` and `Transform` protocols."""
