"""`torchrun ... -m ddp_notebook train.py ARGS` records each rank of a job that another launcher starts."""

import argparse
from pathlib import Path

from ddp_notebook._errors import WrongCall


def _main() -> None:
    parser = argparse.ArgumentParser(
        prog="torchrun ... -m ddp_notebook",
        description="Run an unmodified script as one rank of a job, and record it for ddp_notebook.load(FOLDER).",
    )
    parser.add_argument("--folder", type=Path, help="where to record (default: ddp_notebook_records/JOB)")
    parser.add_argument("-m", "--module", action="store_true", help="the script is a module, as for python -m")
    parser.add_argument("script")
    parser.add_argument("args", nargs=argparse.REMAINDER, help="the script's own arguments")
    options = parser.parse_args()

    from ddp_notebook._payload import targets
    from ddp_notebook._recording import writer

    folder = options.folder or writer.default_folder()
    try:
        script = targets.Script.find(options.script) if options.module else targets.Script.read(Path(options.script))
        folder.mkdir(parents=True, exist_ok=True)
    except WrongCall as error:
        parser.error(str(error))
    except OSError as error:
        parser.error(f"Cannot record to {folder}: {error.strerror}. Name another place with --folder.")
    writer.record(script, options.args, folder)


if __name__ == "__main__":
    _main()
