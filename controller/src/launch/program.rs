//! Inspects a program before it is launched: where it is, and whether the library can be preloaded into it.

use std::ffi::{OsStr, OsString};
use std::fmt;
use std::fs::File;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use object::read::elf::{Dyn, ElfFile64, ProgramHeader};
use object::read::{ReadCache, ReadRef};
use object::{Endianness, FileKind, Object};
use perftap_common::python::is_interpreter_name;

use crate::support::failure::Failure;

/// The longest chain of files that the kernel follows through `#!` lines.
const MAX_INTERPRETER_CHAIN: usize = 5;

/// The number of bytes in which the kernel looks for a `#!` line.
const MAX_SHEBANG_BYTES: u64 = 256;

/// The directories that `execvp` searches if there is no `PATH`.
const DEFAULT_PATH: &str = "/bin:/usr/bin";

const SANITIZER_LIBRARIES: [&[u8]; 3] = [b"libasan.", b"libtsan.", b"libclang_rt."];

/// Why the library cannot or should not be preloaded into a program. Its text follows the program's name.
#[derive(Clone, Copy, Debug)]
pub enum PreloadObstacle {
    Unreadable,
    /// The loader ignores `LD_PRELOAD` for such a program.
    GainsPrivileges,
    Elf32,
    Go,
    Static,
    Musl,
    /// A sanitizer's runtime aborts unless it is the first library, and it supervises every thread.
    Sanitizer,
}

impl fmt::Display for PreloadObstacle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Unreadable => "cannot be read",
            Self::GainsPrivileges => "gains privileges when it starts",
            Self::Elf32 => "is a 32-bit program",
            Self::Go => "is a Go program",
            Self::Static => "is statically linked",
            Self::Musl => "is linked with musl",
            Self::Sanitizer => "is built with a sanitizer",
        })
    }
}

/// Returns the file that `execvp` would execute for `command`.
pub fn locate(command: &OsStr) -> Result<PathBuf, Failure> {
    let search_path = std::env::var_os("PATH").unwrap_or_else(|| DEFAULT_PATH.into());
    which::which_in(command, Some(search_path), ".").map_err(|_| {
        let name = command.display();
        if command.as_bytes().contains(&b'/') && Path::new(command).exists() {
            Failure::NotExecutable(format!("{name} is not executable; try `chmod +x {name}`"))
        } else {
            Failure::NotFound(format!("{name}: command not found; check its spelling and PATH"))
        }
    })
}

/// Returns the obstacle in `program` or, if that is a script, in its interpreter.
pub fn obstacle_to_preloading(program: &Path) -> Option<PreloadObstacle> {
    let chain = std::iter::successors(Some(program.to_path_buf()), |path| read_interpreter(path));
    let executable = chain.take(MAX_INTERPRETER_CHAIN).last()?;
    let Ok(file) = File::open(&executable) else {
        // A missing interpreter is left for `exec` to report.
        return executable.exists().then_some(PreloadObstacle::Unreadable);
    };
    if gains_privileges(&executable, &file) {
        return Some(PreloadObstacle::GainsPrivileges);
    }
    obstacle_in_elf(&ReadCache::new(file))
}

/// Whether a command is Python or a script of it, or names Python for a launcher such as `mpirun` or `env`.
pub fn runs_python(command: &[OsString], program: &Path) -> bool {
    let beginning = read_beginning(program).unwrap_or_default();
    let first_line = beginning.strip_prefix(b"#!").and_then(|text| text.split(|byte| *byte == b'\n').next());
    let mut words = command
        .iter()
        .map(|word| word.as_bytes())
        .chain(first_line.unwrap_or_default().split(u8::is_ascii_whitespace));
    words.any(is_interpreter_name)
}

fn read_beginning(file: &Path) -> Option<Vec<u8>> {
    let mut beginning = Vec::new();
    File::open(file).ok()?.take(MAX_SHEBANG_BYTES).read_to_end(&mut beginning).ok()?;
    Some(beginning)
}

fn read_interpreter(script: &Path) -> Option<PathBuf> {
    parse_shebang(&read_beginning(script)?)
}

/// Returns the interpreter that a file names, if its `beginning` is a `#!` line.
pub fn parse_shebang(beginning: &[u8]) -> Option<PathBuf> {
    let name = beginning.strip_prefix(b"#!")?.trim_ascii_start().split(u8::is_ascii_whitespace).next()?;
    Some(OsStr::from_bytes(name).into())
}

/// Returns whether executing the file would change this process's user, group or capabilities.
fn gains_privileges(path: &Path, file: &File) -> bool {
    let (uid, gid) = (nix::unistd::getuid(), nix::unistd::getgid());
    let changes_id = file.metadata().is_ok_and(|metadata| {
        (metadata.mode() & libc::S_ISUID != 0 && metadata.uid() != uid.as_raw())
            || (metadata.mode() & libc::S_ISGID != 0 && metadata.gid() != gid.as_raw())
    });
    let has_capabilities =
        || xattr::get_deref(path, "security.capability").is_ok_and(|value| value.is_some());
    changes_id || (!uid.is_root() && has_capabilities())
}

/// Returns the obstacle in the executable whose contents are `data`. A file that is not ELF has none.
pub fn obstacle_in_elf<'a>(data: impl ReadRef<'a>) -> Option<PreloadObstacle> {
    let Ok(elf) = ElfFile64::<Endianness, _>::parse(data) else {
        return matches!(FileKind::parse(data), Ok(FileKind::Elf32)).then_some(PreloadObstacle::Elf32);
    };
    let endian = elf.endian();
    if [".go.buildinfo", ".note.go.buildid"].iter().any(|name| elf.section_by_name(name).is_some()) {
        return Some(PreloadObstacle::Go);
    }
    let loader =
        elf.elf_program_headers().iter().find_map(|segment| segment.interpreter(endian, data).ok()?);
    let Some(loader) = loader else { return Some(PreloadObstacle::Static) };
    if String::from_utf8_lossy(loader).contains("musl") {
        return Some(PreloadObstacle::Musl);
    }
    let (entries, strings_index) = elf.elf_section_table().dynamic(endian, data).ok()??;
    let strings = elf.elf_section_table().strings(endian, data, strings_index).ok()?;
    for entry in entries.iter().filter(|entry| entry.d_tag(endian) == object::elf::DT_NEEDED) {
        if let Ok(library) = entry.string(endian, strings)
            && SANITIZER_LIBRARIES.iter().any(|prefix| library.starts_with(prefix))
        {
            return Some(PreloadObstacle::Sanitizer);
        }
    }
    None
}
