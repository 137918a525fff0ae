"""`--import`: imports the user's modules, so that their `fc.register_model` calls run."""

import importlib
import sys
from contextlib import redirect_stdout
from pathlib import Path

from frugalconv.errors import UsageError, summarize_error


def import_user_modules(modules: list[str] | None) -> None:
    """Import each module name or .py path in `modules`."""
    for module in modules or []:
        try:
            with redirect_stdout(sys.stderr):  # A print() in the module would corrupt --json output.
                if module.endswith(".py"):
                    _import_file(Path(module).expanduser().absolute())
                else:
                    sys.path.insert(0, str(Path.cwd()))
                    importlib.import_module(module)
        except (Exception, SystemExit) as error:  # The module's code can raise any type.
            raise UsageError(f"--import {module} failed ({summarize_error(error)})") from error


def _import_file(path: Path) -> None:
    """Import by name, not by location: worker processes unpickle the module's functions by that name."""
    if not path.is_file():
        raise FileNotFoundError(f"{path} does not exist")
    if "." in path.stem:
        raise ImportError(f"the module name {path.stem!r} contains a dot: rename the file")
    sys.path.insert(0, str(path.parent))
    imported_file = getattr(importlib.import_module(path.stem), "__file__", None)
    if imported_file is None or not path.samefile(imported_file):
        raise ImportError(f"another module is already named {path.stem!r}: rename the file")
