"""The devices that do the arithmetic."""
