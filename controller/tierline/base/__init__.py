"""What every layer uses: errors, durations, secrets, JSON and the terminal."""
