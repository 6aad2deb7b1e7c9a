"""A policy's rules, and the route that they give a step."""
