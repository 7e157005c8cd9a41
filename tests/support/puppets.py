"""A real server whose engines a test can hold up or break, through files in a folder."""

from contextlib import contextmanager

import servers

# Each engine notes its process in `engines` and its steps in `steps`. While `hold` exists, steps beyond the
# number in `after` wait. The first step to find `fail` takes it away and raises.
PROGRAM = """
import os, pathlib, sys, time
from sluice.cli import main, serve
from sluice.server.models import loading

folder, load = pathlib.Path(sys.argv[1]), loading.open_engine

def take_control():
    from sluice.runtime.runner import Runner

    def controlled(*arguments, launch=Runner.launch, **keywords):
        with (folder / "steps").open("a") as steps:
            steps.write(".")
            count = steps.tell()
        while (folder / "hold").exists() and count > int((folder / "after").read_text() or 0):
            time.sleep(0.01)
        if (folder / "fail").exists():
            (folder / "fail").unlink(missing_ok=True)
            raise RuntimeError("the card fell out")
        return launch(*arguments, **keywords)

    Runner.launch = controlled
    with (folder / "engines").open("a") as engines:
        print(os.getpid(), file=engines)
    return []

if "--ray" in sys.argv:  # Of this program, only what a replica calls after loading is sent to it.
    serve._features = lambda engine: take_control()
else:
    loading.open_engine = lambda *arguments, **keywords: take_control() or load(*arguments, **keywords)
sys.exit(main(sys.argv[2:]))
"""


@contextmanager
def serve_puppet(model, folder, *flags, **keywords):
    """The server also has `hold(steps)`, which allows that many more, `release()`, `steps()` and `pids()`."""
    (folder / "steps").touch()
    with servers.serve(model, *flags, program=("-c", PROGRAM, folder), **keywords) as server:

        def hold(steps):
            (folder / "after").write_text(str(server.steps() + steps))
            (folder / "hold").touch()

        server.steps = lambda: (folder / "steps").stat().st_size
        server.pids = lambda: [int(pid) for pid in (folder / "engines").read_text().split()]
        server.hold, server.release = hold, (folder / "hold").unlink
        yield server
