"""What IPython's autoreload extension has been asked to do."""

from typing import Any

from ddp_notebook._internals import names


def covers(shell: Any, module: str) -> bool:
    magics = shell.magics_manager.registry.get("AutoreloadMagics") if shell else None
    reloader = names.AUTORELOADER.of(magics) if magics else None
    is_on = reloader and reloader.enabled and module not in reloader.skip_modules
    return bool(is_on and reloader and (reloader.check_all or module in reloader.modules))
