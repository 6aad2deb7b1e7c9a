"""Agents that run elsewhere: their OpenTelemetry spans, booked as tasks."""
