"""The rounding of every metric that tracing writes."""

from decimal import ROUND_HALF_UP, Context, Decimal
from functools import lru_cache

_CONTEXT = Context(prec=60, rounding=ROUND_HALF_UP)


@lru_cache(maxsize=1 << 14)
def round_half_up(value: float, decimals: int) -> float:
    """Round the decimal representation of `value` to `decimals` digits, with ties away from zero."""
    return float(Decimal(repr(value)).quantize(Decimal(1).scaleb(-decimals), context=_CONTEXT))
