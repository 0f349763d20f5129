"""Compares floating-point results with exact ones, which may be far beyond any dtype's range."""

import math
from fractions import Fraction

import torch


def ulp(value, dtype):
    info = torch.finfo(dtype)
    size = max(abs(value), Fraction(info.tiny))
    power = Fraction(2) ** (size.numerator.bit_length() - size.denominator.bit_length())
    return Fraction(info.eps) * (power if power <= size else power / 2)


def assert_near(actual, expected, name):
    """`expected` has each element's exact value, and the error that it may have beyond an ulp."""
    largest = Fraction(torch.finfo(actual.dtype).max)
    for index, (got, pair) in enumerate(zip(actual.flatten().tolist(), expected, strict=True)):
        want, slack = map(Fraction, pair)
        if math.isfinite(got):
            is_right = abs(Fraction(got) - want) <= ulp(want, actual.dtype) + slack
        else:
            is_right = not math.isnan(got) and (want if got > 0 else -want) + slack > largest
        shown = float(want) if abs(want) <= largest else "beyond the dtype"
        assert is_right, f"{name}: element {index} is {got}, not {shown}"
