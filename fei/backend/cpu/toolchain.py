"""The C compilers that can build kernels, and how to run one.

`CC` names a compiler. Without it there are the system's and the one in the `ziglang` package. `FEI_CFLAGS` adds flags.
"""

import os
import platform
import shlex
import shutil
import signal
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path

from fei.errors import BackendError

SOURCES = Path(__file__).parent / "csrc"
INSTALL_ADVICE = "Run `pip install ziglang` (fei's extra `compiler`), or install GCC or Clang."
_FLAGS = ("-O2", "-std=gnu11", "-ffp-contract=fast", "-fno-math-errno", "-shared", "-pipe")
_SUFFIXES = {"win32": ".dll", "darwin": ".dylib"}


@dataclass(frozen=True)
class Toolchain:
    """A C compiler, with the flags that make a shared library of kernels."""

    command: tuple[str, ...]
    flags: tuple[str, ...]
    suffix: str
    version: str  # the program's size and date, since asking it would take a subprocess at every start

    def with_flags(self, *flags: str) -> "Toolchain":
        """The same compiler with further flags, given as GCC spells them."""
        if Path(self.command[0]).stem == "zig":
            flags = tuple(flag.replace("x86-64-", "x86_64_").replace("=x86-64", "=x86_64") for flag in flags)
        return replace(self, flags=(*self.flags, *flags))

    def compile(self, text: str, library: Path) -> None:
        """Compiles C text into a shared library. Zig keeps its own cache beside that file."""
        command = [*self.command, f"-I{SOURCES}", "-x", "c", "-", "-o", str(library), *self.flags]
        environment = os.environ | dict.fromkeys(("ZIG_GLOBAL_CACHE_DIR", "ZIG_LOCAL_CACHE_DIR"), str(library.parent))
        # Ctrl-C must not look like a compiler failure. In its own session, it can be hit only while it starts.
        for _ in range(3):
            result = subprocess.run(
                command,
                input=text,
                capture_output=True,
                encoding="utf-8",
                errors="replace",
                env=environment,
                start_new_session=True,
                creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),  # on Windows, a console of its own
            )
            if result.returncode != -signal.SIGINT:
                break
        if result.returncode:
            raise BackendError(f"{self.command[0]} failed with status {result.returncode}:\n{result.stderr[-2000:]}")


def find_toolchains(cc: str, extra_flags: str, search_path: str) -> list[Toolchain]:
    """The compilers to try, in order, given the values of `CC`, `FEI_CFLAGS` and `PATH`. There is at least one."""
    named, flags = _split(cc), _split(extra_flags)
    found = list(_installed(named, search_path))
    if not found:
        raise BackendError(f"CC names {named[0]}, which was not found." if named else "No C compiler was found.")
    is_x86 = platform.machine().lower() in ("x86_64", "amd64")
    if not is_x86:  # GCC would move loads early, and spill the microkernel's sums. Clang ignores this.
        flags.insert(0, "-fno-schedule-insns")
    if not any(flag.startswith(("-march=", "-mcpu=")) for flag in flags):
        if is_x86:
            flags.append("-march=native")
        elif sys.platform != "darwin":  # where the default is Apple's first processor, and `native` may be unknown
            flags.append("-mcpu=native")
    return [toolchain.with_flags(*flags) for toolchain in found]


def zig_toolchain(system: str = sys.platform) -> Toolchain | None:
    """The Clang in the `ziglang` package, if installed, with the flags for a system as `sys.platform` names it."""
    package = find_spec("ziglang")
    folder = Path(package.origin).parent if package and package.origin else None
    if folder is None or (program := shutil.which("zig", path=folder)) is None:
        return None
    # Unlike Clang, Zig adds debug information and sanitizers, and first spends seconds on building its runtime.
    flags = ["-s", "-fno-sanitize=undefined", "-fomit-frame-pointer", "--rtlib=none"]
    if system == "win32":  # it would also build MinGW's runtime, which takes over a minute
        flags += ["-nostdlib", "-lkernel32", "-lucrtbase", "-include", str(SOURCES / "runtime/windows_startup.h")]
        flags += ["-isystem", str(folder / "lib/libc/include/any-windows-any")]
    return _toolchain([program, "cc"], system, *flags)


def _installed(named: list[str], search_path: str) -> Iterator[Toolchain]:
    # What Windows has on its path is mostly MinGW's GCC or a Clang for Microsoft's linker, and neither will do.
    names = named[:1] or ([] if sys.platform == "win32" else ["cc", "gcc", "clang"])
    program = next(filter(None, (shutil.which(name, path=search_path or None) for name in names)), None)
    if program and not _is_apple_stub(program):
        yield _toolchain([program, *named[1:]], sys.platform)
    if not named and (zig := zig_toolchain()):
        yield zig


def _toolchain(command: list[str], system: str, *flags: str) -> Toolchain:
    status = Path(command[0]).stat()
    posix = () if system == "win32" else ("-fPIC", "-pthread", "-lm")
    version = f"{status.st_size}-{status.st_mtime_ns}"
    return Toolchain(tuple(command), (*_FLAGS, *posix, *flags), _SUFFIXES.get(system, ".so"), version)


def _is_apple_stub(program: str) -> bool:
    """Whether this is macOS's stand-in for a compiler, which opens a dialog that offers to install one."""
    if sys.platform == "darwin" and program.startswith("/usr/bin/"):
        return subprocess.run(["/usr/bin/xcode-select", "--print-path"], capture_output=True).returncode != 0
    return False


def _split(text: str) -> list[str]:
    """Splits words as a shell does. On Windows, a backslash is part of a path."""
    try:
        return shlex.split(text.replace("\\", "/") if sys.platform == "win32" else text)
    except ValueError as error:
        raise BackendError(f"CC or FEI_CFLAGS cannot be read: {error}.") from error
