"""Textbook binomial intervals, as oracles for the bootstrap. They share no code with the product."""

import math


def compute_mid_p_cdf(hit_count, trial_count, rate):
    """Return P(X < hit_count) + P(X = hit_count) / 2 for X ~ Binomial(trial_count, rate)."""
    probabilities = [
        math.comb(trial_count, k) * rate**k * (1 - rate) ** (trial_count - k) for k in range(hit_count + 1)
    ]
    return sum(probabilities) - probabilities[-1] / 2


def compute_mid_p_interval(hit_count, trial_count):
    """Return the 95% mid-p interval of a binomial rate, by bisection."""

    def find_rate(cdf_value):
        low, high = 0.0, 1.0
        for _ in range(30):
            middle = (low + high) / 2
            is_too_low = compute_mid_p_cdf(hit_count, trial_count, middle) > cdf_value
            low, high = (middle, high) if is_too_low else (low, middle)
        return low

    return find_rate(0.975), find_rate(0.025)


def compute_difference_interval(first_hit_count, second_hit_count, trial_count):
    """Return the 95% interval of the difference of two independent rates, by Newcombe's square-and-add method."""
    first_rate, second_rate = first_hit_count / trial_count, second_hit_count / trial_count
    first_low, first_high = compute_mid_p_interval(first_hit_count, trial_count)
    second_low, second_high = compute_mid_p_interval(second_hit_count, trial_count)
    difference = first_rate - second_rate
    return (
        difference - math.hypot(first_rate - first_low, second_high - second_rate),
        difference + math.hypot(first_high - first_rate, second_rate - second_low),
    )
