"""With FAIL_ON_SKIP set, as in CI, a test that skips for a reason not listed here fails.

Otherwise a program that CI no longer installs would silently take its tests with it.
"""

import os

import pytest

# Skips that depend on the machine, and that .ci/run cannot prevent by installing something.
EXPECTED = {
    # The collections have licences of their own, so they are not in the repository.
    "the test collections and reference vectors are not beside this checkout",
    # They are another project's files.
    "KUBERAY_CRDS does not name the folder of KubeRay's CRDs",
    # Debian has no package of it.
    "hadolint is not on PATH",
    # The kernels are tested on each instruction set that the processor has.
    "the paths are x86's",
    "this CPU cannot run that instruction set",
    "this CPU cannot run that path",
    # The test of falling back to the CPU cannot run on a machine with a real GPU.
    "needs a GPU that only Ray believes in",
}


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return fail_if_unexpected((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return fail_if_unexpected((yield))


def fail_if_unexpected(report):
    if os.environ.get("FAIL_ON_SKIP") and report.skipped and not hasattr(report, "wasxfail"):
        reason = report.longrepr[2].removeprefix("Skipped: ")
        if reason not in EXPECTED:
            report.outcome = "failed"
            report.longrepr = f"skipped for a reason that tests/support/skips.py lacks: {reason}"
    return report
