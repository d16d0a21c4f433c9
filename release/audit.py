"""Checks that a wheel needs nothing newer than one version of glibc: audit.py VERSION WHEEL

auditwheel checks the wheel's own files. It cannot see the libraries that the command embeds, so this script
finds them in the command's bytes, and checks each as a file of its own.
"""

from __future__ import annotations

import io
import re
import subprocess
import sys
import zipfile
from typing import Any

from elftools.elf.elffile import ELFFile

EMBEDDED_LIBRARIES = ["libperftap-gpu.so", "libperftap-rocm.so", "libperftap.so"]
SYSTEM_LIBRARIES = r"lib(c|dl|gcc_s|m|pthread|rt|util)\.so\.\d|ld-linux-.*"
# This is the newest version of libgcc's symbols that manylinux_2_28 allows.
LIBGCC_VERSION = "7.0.0"
# A 64-bit, little-endian ELF header of a shared object begins like this.
SHARED_OBJECT_HEADER = re.compile(rb"\x7fELF\x02\x01\x01[\x00\x03]\x00{8}\x03\x00")


def parse_version(text: str) -> list[int]:
    return [int(part) for part in re.findall(r"\d+", text)]


def section(file: ELFFile, name: str) -> Any:
    """The class of the result depends on the section's type."""
    return file.get_section_by_name(name)


def dynamic_strings(file: ELFFile, tag: str) -> list[str]:
    """Returns the values of a tag of the dynamic section, such as `needed` for DT_NEEDED."""
    entries = section(file, ".dynamic").iter_tags(f"DT_{tag.upper()}")
    return [getattr(entry, tag) for entry in entries]


def embedded_libraries(command: bytes) -> dict[str, ELFFile]:
    libraries = {}
    for header in SHARED_OBJECT_HEADER.finditer(command, 1):
        library = ELFFile(io.BytesIO(command[header.start() :]))
        libraries[dynamic_strings(library, "soname")[0]] = library
    return libraries


def faults_of(file: ELFFile, glibc: str) -> list[str]:
    faults = []
    for needed in dynamic_strings(file, "needed"):
        if not re.fullmatch(SYSTEM_LIBRARIES, needed):
            faults.append(f"needs {needed}")
    for path in dynamic_strings(file, "rpath") + dynamic_strings(file, "runpath"):
        faults.append(f"searches {path}")
    for _, versions in section(file, ".gnu.version_r").iter_versions():
        for version in versions:
            newest = LIBGCC_VERSION if version.name.startswith("GCC_") else glibc
            # A version with no number, such as GLIBC_PRIVATE, is not portable either.
            number = parse_version(version.name)
            if not number or number > parse_version(newest):
                faults.append(f"needs {version.name}")
    # A library still links if it calls a function that the old glibc lacks. That symbol gets no version.
    symbol_versions = section(file, ".gnu.version")
    for index, symbol in enumerate(section(file, ".dynsym").iter_symbols()):
        is_required = symbol["st_shndx"] == "SHN_UNDEF" and symbol["st_info"]["bind"] == "STB_GLOBAL"
        if is_required and symbol_versions.get_symbol(index)["ndx"] in ("VER_NDX_LOCAL", "VER_NDX_GLOBAL"):
            faults.append(f"needs {symbol.name}, which glibc {glibc} does not define")
    return faults


def audit(glibc: str, wheel: str) -> list[str]:
    faults = []
    shown = subprocess.check_output([sys.executable, "-m", "auditwheel", "show", wheel], text=True)
    print(shown)
    tag = re.search(r'platform\s+tag:\s+"manylinux_(\d+_\d+)_(\w+)"', shown)
    if not tag or parse_version(tag[1]) > parse_version(glibc) or not wheel.endswith(f"_{tag[2]}.whl"):
        faults.append(f"auditwheel does not find the wheel fit for glibc {glibc}")

    with zipfile.ZipFile(wheel) as archive:
        [name] = [name for name in archive.namelist() if name.endswith("/scripts/perftap")]
        command = archive.read(name)
    for fault in faults_of(ELFFile(io.BytesIO(command)), glibc):
        faults.append(f"the command {fault}")
    libraries = embedded_libraries(command)
    if sorted(libraries) != EMBEDDED_LIBRARIES:
        faults.append(f"the command embeds {sorted(libraries)}, and not {EMBEDDED_LIBRARIES}")
    for name, library in libraries.items():
        print(f"The embedded {name} needs {', '.join(dynamic_strings(library, 'needed'))}.")
        faults.extend(f"{name} {fault}" for fault in faults_of(library, glibc))
    return faults


if __name__ == "__main__":
    sys.exit("\n".join(audit(sys.argv[1], sys.argv[2])) or None)
