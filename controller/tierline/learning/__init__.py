"""The background work behind learned tiers, gates and floors, and its reports."""
