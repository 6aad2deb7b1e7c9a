"""OpenTelemetry: making spans, sorting out their text, and sending them on."""
