"""Training beside a scanner that refuses each file operation once. For `Process`, as an audit hook is for life."""

import os
import re
import sys
from pathlib import Path

import main_train
from kairkit.core import files
from tests.support.harness import ROOT

EVENTS = ("open", "os.rename", "os.remove", "os.mkdir", "os.rmdir", "os.listdir", "os.scandir", "os.utime", "os.stat")
_PRODUCT = tuple(str(ROOT / name) for name in ("kairkit", "models", "data", "utils", "main_"))


def main(argv):
    """Prints each refusal. Operations differ by their kind, their file, and the calls that led to them."""
    here, seen, stat = os.getcwd(), set(), os.stat

    def refuse_once(event, arguments):
        if event not in EVENTS or not isinstance(arguments[0], str | Path):
            return
        path = os.path.abspath(arguments[0])
        if not path.startswith(os.path.join(here, "runs" if event == "os.stat" else "")):
            return
        frame, calls = sys._getframe(), []
        while frame := frame.f_back:
            if frame.f_code.co_filename.startswith(_PRODUCT):
                calls.append((frame.f_code.co_filename, frame.f_lineno))
        if not calls:
            return
        name = re.sub(r"[0-9a-f]{32}|tfevents.*", "", os.path.relpath(path, here))
        if (key := (event, name, *calls)) not in seen:
            seen.add(key)
            print(f"Refused {event} {Path(name).as_posix()}", flush=True)
            raise PermissionError(13, "Permission denied", path)

    def audited_stat(path, *args, **kwargs):
        refuse_once("os.stat", [path])
        return stat(path, *args, **kwargs)

    files._PAUSES = (0,) * 100  # listing a folder is one action, with a refusal for each of its files
    os.stat = audited_stat
    sys.addaudithook(refuse_once)
    return main_train.main(argv)
