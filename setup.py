"""Builds the two pybind11 extensions. Neither links libtorch, so the build needs no torch."""

import os
import platform
import shutil
import subprocess
import sys
from glob import glob
from pathlib import Path

import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

FLAGS = ["-std=c++17", "-O3", "-g0", "-fvisibility=hidden"]
OPENMP = [] if sys.platform == "darwin" else ["-fopenmp"]  # Apple's compiler ships no OpenMP
LANES: dict[int, list[str]] = {4: []}
if platform.machine() == "x86_64":
    LANES[8] = ["-mavx2", "-mfma"]
    LANES[16] = [*LANES[8], "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
GPU_TARGETS = [
    "-gencode=arch=compute_80,code=[sm_80,compute_80]",
    "-gencode=arch=compute_90,code=[sm_90,compute_90]",
]
NVCC = shutil.which("nvcc") or shutil.which(
    "nvcc", path=str(Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin"))
)


class Build(build_ext):
    def build_extension(self, ext: Extension) -> None:
        output = Path(self.get_ext_fullpath(ext.name))
        newest = max(Path(source).stat().st_mtime for source in ext.depends)
        if not self.force and output.exists() and output.stat().st_mtime > newest:
            return
        if ext.name == "rlkern._cuda":
            self.build_cuda(ext, output)
        else:
            self.build_cpu(ext)

    def build_cpu(self, ext: Extension) -> None:
        for lanes, instructions in LANES.items():
            ext.extra_objects += self.compiler.compile(
                ["csrc/cpu/rows.cpp", "csrc/cpu/divergence.cpp", "csrc/cpu/decoding.cpp"],
                output_dir=f"{self.build_temp}/lanes{lanes}",
                macros=[("RLKERN_LANES", str(lanes))],
                extra_postargs=FLAGS + OPENMP + instructions,
            )
        super().build_extension(ext)

    def build_cuda(self, ext: Extension, output: Path) -> None:
        output.parent.mkdir(parents=True, exist_ok=True)
        includes = [f"-I{folder}" for folder in ext.include_dirs + self.include_dirs]
        command = [NVCC or "nvcc", "-std=c++17", "-O3", "-shared", "-cudart=static", "-ftz=true"]
        command += ["-Xcompiler=-fPIC,-fvisibility=hidden", "-Xlinker=--exclude-libs=ALL"]
        command += ["-Xptxas=-warn-spills", *GPU_TARGETS, *includes, *ext.sources]
        try:
            subprocess.run([*command, "-o", str(output)], check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            raise CompileError(f"nvcc could not build {ext.name}: {error}") from error


def extension(name: str, sources: list[str], *, optional: bool) -> Extension:
    return Extension(
        f"rlkern._{name}",
        sources,
        depends=[*glob("csrc/*.h"), *glob(f"csrc/{name}/*"), "setup.py"],
        include_dirs=[pybind11.get_include()],
        extra_compile_args=FLAGS,
        extra_link_args=OPENMP,
        language="c++",
        optional=optional,
    )


cuda = os.environ.get("RLKERN_CUDA", "")
if cuda not in ("", "0", "1"):
    raise SystemExit(f"RLKERN_CUDA must be 0 or 1, not {cuda!r}")
extensions = [extension("cpu", ["csrc/cpu/module.cpp"], optional=True)]
if cuda == "1" or (NVCC and cuda != "0"):
    sources = ["csrc/cuda/module.cpp", "csrc/cuda/rows.cu"]
    extensions.append(extension("cuda", sources, optional=cuda != "1"))

setup(ext_modules=extensions, cmdclass={"build_ext": Build})
