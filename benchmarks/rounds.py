"""Measuring in turns, so that the machine's drift falls on all sides alike."""

from statistics import median


def in_turns(rounds, *measures):
    """Each measure's figures, after one round that is thrown away."""
    figures = {measure: [] for measure in measures}
    for number in range(rounds + 1):
        for measure in reversed(measures) if number % 2 else measures:
            figures[measure].append(measure())
    return [own[1:] for own in figures.values()]


def ratios(figures, baseline):
    return [own / other for own, other in zip(figures, baseline, strict=True)]


def with_range(figures, digits=2):
    middle, low, high = (f"{pick(figures):.{digits}f}" for pick in (median, min, max))
    return f"{middle} ({low} to {high})"
