import subprocess
import sys

import ddp_notebook as dn


def test_the_public_names_are_these():
    functions = ["attach", "check", "compare", "environment", "estimate", "load", "reproduce", "start", "trial"]
    assert dn.__all__ == ["Comparison", "Environment", "Estimate", "Finding", "Location", "Report", "Trial", *functions]
    assert all(getattr(dn, name).__doc__ for name in dn.__all__)
    assert not [name for name in vars(dn) if not name.startswith("_") and name != "load_ipython_extension"]


def test_importing_the_package_imports_neither_torch_nor_ipython():
    code = (
        "import sys, ddp_notebook as dn; dn.trial, dn.load, dn.Report; print({'torch', 'IPython'} & set(sys.modules))"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "set()\n"
