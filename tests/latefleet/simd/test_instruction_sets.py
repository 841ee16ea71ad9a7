import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest

from latefleet.simd.target import FEATURES

ROOT = Path(__file__).parents[3]
AVX2 = "+avx,+avx2,+fma,+f16c,+bmi,+bmi2"


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the paths are x86's")
@pytest.mark.parametrize("features", ["", AVX2, AVX2 + ",+avxvnni"])
def test_the_simd_layer_is_right_on_lesser_cpus(features):
    if not {name[1:] for name in features.split(",") if name} <= FEATURES:
        pytest.skip("this CPU cannot run that path")
    target = {"NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": features}
    command = [sys.executable, "-m", "pytest", "-q", "tests/latefleet/simd/test_dots.py"]
    run = subprocess.run(command, cwd=ROOT, env=os.environ | target, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout
