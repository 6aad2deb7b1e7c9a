"""Commands that submit, show and steer tasks."""
