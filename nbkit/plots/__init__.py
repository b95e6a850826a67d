"""Pictures of the analyses' tables."""
