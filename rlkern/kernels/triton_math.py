"""Elementary functions that keep their precision near zero.

libdevice has them too, but does not run in the interpreter, where CI checks these kernels.
"""

import triton
import triton.language as tl

LOG2E = tl.constexpr(1.4426950408889634)
LN2 = tl.constexpr(0.6931471805599453)


@triton.jit
def log1p(x: tl.tensor) -> tl.tensor:
    """For x >= 0. Small values use log(1 + x) = 2 atanh(x / (2 + x))."""
    s = x / (2.0 + x)
    square = s * s
    series = 2.0 * s * (1.0 + square * (1 / 3 + square * (1 / 5 + square * (1 / 7))))
    return tl.where(x < 0.25, series, tl.log(1.0 + x))


@triton.jit
def exp_remainder(x: tl.tensor) -> tl.tensor:
    """exp(x) - 1 - x."""
    tail = 1 / 24 + x * (1 / 120 + x * (1 / 720 + x * (1 / 5040 + x * (1 / 40320))))
    series = x * x * (1 / 2 + x * (1 / 6 + x * tail))
    return tl.where(tl.abs(x) < 0.5, series, tl.exp(x) - 1.0 - x)


@triton.jit
def expm1(x: tl.tensor) -> tl.tensor:
    return tl.where(tl.abs(x) < 0.5, x + exp_remainder(x), tl.exp(x) - 1.0)


@triton.jit
def softcap(z: tl.tensor, inner: tl.tensor, CAPPED: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """tanh(inner * z) and the derivative of tanh there; z and 1 without a softcap."""
    slope = tl.full(z.shape, 1.0, tl.float32)
    if CAPPED:
        x = z * inner
        square = x * x
        q = tl.exp2(tl.abs(x) * (-2.0 * LOG2E))
        r = 1.0 / (1.0 + q)
        far = (1.0 - q) * r
        series = -1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835)))
        z = tl.where(square < 0.0625, x + x * square * series, tl.where(x < 0, -far, far))
        slope = 4.0 * q * r * r
    return z, slope
