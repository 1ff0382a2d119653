"""What kind of disk a folder is on, and where this machine has room of its own."""

import os
import shutil
import stat
import sys
from contextlib import suppress
from pathlib import Path
from typing import Literal

from kairkit.core.files import StrPath, real_path

# As mounts name their types, without "fuse.". Windows gives "remote" and "ramdisk" among the options instead.
_SHARED = frozenset(
    {"remote", "nfs", "nfs4", "cifs", "smb3", "smbfs", "afs", "afpfs", "webdav", "davfs", "sshfs"}
    | {"lustre", "gpfs", "beegfs", "ceph", "ceph-fuse", "glusterfs", "panfs", "wekafs", "pvfs2", "gfs2", "ocfs2"}
    | {"s3fs", "gcsfuse", "rclone", "juicefs", "blobfuse2", "mfs", "daos", "quobyte"}
)
_IN_MEMORY = frozenset({"ramdisk", "tmpfs", "ramfs", "rootfs", "devtmpfs"})
_SCRATCH = ("/var/tmp", "/tmp")


def disk_kind(path: StrPath) -> Literal["local", "network", "memory"]:
    """`path` need not exist. A disk of an unknown type counts as local."""
    import psutil

    place = real_path(path)
    if place.drive.startswith("\\\\"):  # a share on Windows
        return "network"
    words: set[str] = set()
    with suppress(OSError):  # a sandbox may hide the mounts
        above = [mount for mount in psutil.disk_partitions(all=True) if place.is_relative_to(mount.mountpoint)]
        # Of two mounts at one point, such as an automounter's and its disk's, the later one is seen.
        for mount in sorted(above, key=lambda mount: len(mount.mountpoint))[-1:]:
            words = {mount.fstype.removeprefix("fuse."), *mount.opts.split(",")}
    return "network" if words & _SHARED else "memory" if words & _IN_MEMORY else "local"


def local_scratch(name: str, least_bytes: int) -> Path | None:
    """A folder of this user's alone, on a disk of this machine. A new one is made only where there is so much room."""
    if sys.platform == "win32":
        return None
    for base in filter(os.path.isabs, (os.environ.get("TMPDIR", ""), *_SCRATCH)):
        folder = real_path(base) / f"{name}-{os.getuid()}"
        with suppress(OSError):
            if disk_kind(base) == "local" and (folder.exists() or shutil.disk_usage(base).free >= least_bytes):
                require_private(folder)
                return folder
    return None


def require_private(folder: Path) -> None:
    """Make the folder if need be. Raises PermissionError if another user could read it, fill it or swap it."""
    around = folder.parent.stat().st_mode
    if sys.platform != "win32" and (around & stat.S_ISVTX or not around & stat.S_IWOTH):
        folder.mkdir(mode=0o700, exist_ok=True)
        status = folder.lstat()
        if stat.S_ISDIR(status.st_mode) and status.st_uid == os.getuid() and not status.st_mode & 0o077:
            return
    raise PermissionError(f"{folder} is open to other users")
