"""Builds the CPU kernels. The rest of the configuration is in pyproject.toml.

They are plain shared libraries for ctypes, one per instruction set, and need neither torch nor
Python's headers. If they do not compile, the install goes on and the ops use their reference.
"""

import copy
import os
import sysconfig
from glob import glob

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

FLAGS = [
    "-std=c++17",
    "-O3",
    "-g0",
    "-ffp-contract=fast",
    "-fno-trapping-math",
    "-fvisibility=hidden",
    "-pthread",
]
INSTRUCTION_SETS: dict[str, list[str]] = {"baseline": []}
if sysconfig.get_platform().endswith("x86_64"):
    AVX2 = ["-mavx2", "-mfma"]
    INSTRUCTION_SETS["avx2"] = AVX2
    INSTRUCTION_SETS["avx512"] = [*AVX2, "-mavx512f", "-mavx512vl", "-mavx512dq", "-mavx512bw"]


class BuildLibraries(build_ext):
    def finalize_options(self) -> None:
        super().finalize_options()
        self.parallel = self.parallel or len(INSTRUCTION_SETS)

    def build_extension(self, ext: Extension) -> None:
        # The builds share their source, and would write the same object file at once.
        own = copy.copy(self)
        own.build_temp = os.path.join(self.build_temp, ext.name)
        build_ext.build_extension(own, ext)

    def get_ext_filename(self, fullname: str) -> str:
        return os.path.join(*fullname.split(".")) + ".kernels.so"

    def get_export_symbols(self, ext: Extension) -> list[str]:
        return []


class WheelForAnyPython(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


if __name__ == "__main__":
    setup(
        cmdclass={"build_ext": BuildLibraries, "bdist_wheel": WheelForAnyPython},
        ext_modules=[
            Extension(
                f"ampmigrate.compat.ops._backends.{name}",
                sources=["csrc/library.cpp"],
                depends=sorted(glob("csrc/*.h")),
                extra_compile_args=[*FLAGS, *flags],
                extra_link_args=["-pthread"],
                optional=True,
            )
            for name, flags in INSTRUCTION_SETS.items()
        ],
    )
