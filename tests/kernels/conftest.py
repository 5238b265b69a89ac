"""Tests in this folder run on every back end: on a GPU if there is one, else interpreted."""

import pytest
import torch

GPU = torch.cuda.is_available()
BACKENDS = ["torch", "cpu", "triton", *["cuda"] * GPU]


@pytest.fixture(autouse=True)
def interpreter_rounds_like_a_gpu(monkeypatch):
    """Triton's interpreter truncates fp32 to bf16, where a GPU rounds to the nearest."""
    import triton.language as tl
    from triton.runtime import interpreter

    def convert(values, source, target, mode, stock=interpreter._convert_float):
        if (source, target) != (tl.float32, tl.bfloat16):
            return stock(values, source, target, mode)
        return torch.tensor(values, device="cpu").bfloat16().view(torch.uint16).numpy()

    monkeypatch.setattr(interpreter, "_convert_float", convert)


@pytest.fixture(autouse=True)
def interpreter_compares_like_a_gpu(monkeypatch):
    """It gives a comparison its operands' type, and from Triton 3.9 refuses that as a mask."""
    import triton.language as tl
    from triton.runtime.interpreter import InterpreterBuilder

    def binary_op(*arguments, stock=InterpreterBuilder.binary_op):
        result = stock(*arguments)
        if result.data.dtype == bool:
            result.dtype = tl.int1
        return result

    monkeypatch.setattr(InterpreterBuilder, "binary_op", binary_op)


@pytest.fixture(params=BACKENDS)
def backend(request):
    """The back end's name. Tensors that the test makes are on its device."""
    with torch.device("cuda" if GPU and request.param != "cpu" else "cpu"):
        yield request.param


@pytest.fixture
def triton_device():
    with torch.device("cuda" if GPU else "cpu"):
        yield


@pytest.fixture
def narrow_matmuls(monkeypatch):
    """Makes the CPU multiply in the inputs' own 16-bit dtype, as a GPU does."""
    monkeypatch.setattr("rlkern.kernels.head.matmuls.matmul_dtype", lambda dtype, device: dtype)
