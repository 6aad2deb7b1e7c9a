"""Imports outcomes, exchange rates, providers' bills and labelled history."""
