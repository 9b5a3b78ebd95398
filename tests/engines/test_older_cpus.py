"""The simd kernels' tests again, in a process that builds the kernels for another x86 CPU."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from llvmlite.binding import get_host_cpu_name
from numba.core.codegen import get_host_cpu_features

from engines.kernels.cpu.simd import INSTRUCTION_SET

HERE = Path(__file__).parent
AVX2_CPU = "znver3"  # the CPU for which LLVM is quickest to spill

pytestmark = pytest.mark.skipif(os.uname().machine != "x86_64", reason="the CPUs are x86's")


def assert_pass_on(cpu, features, cache, *files):
    env = {"NUMBA_CPU_NAME": cpu, "NUMBA_CPU_FEATURES": features, "NUMBA_CACHE_DIR": str(cache)}
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"]
    command += [HERE / file for file in files]
    command += ["-k", "(simd and not triton) or test_cpu_kernels"]
    result = subprocess.run(command, env=os.environ | env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-2000:]
    assert "skipped" not in result.stdout


def test_without_avx(tmp_path):
    assert_pass_on("x86-64", "", tmp_path, "test_kernels.py")


@pytest.mark.skipif("+avx2" not in get_host_cpu_features(), reason="this CPU cannot run AVX2")
@pytest.mark.skipif(
    (get_host_cpu_name(), INSTRUCTION_SET) == (AVX2_CPU, "AVX2"),
    reason="on this CPU, the other tests already run that build",
)
def test_with_avx2(tmp_path):
    files = "test_kernels.py", "test_cpu_kernels.py"
    assert_pass_on(AVX2_CPU, "+avx,+avx2,+fma,+f16c", tmp_path, *files)
