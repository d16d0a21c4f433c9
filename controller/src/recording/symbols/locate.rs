//! Finds a module's file and its debug files, and proves each to be the right one.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use memmap2::{Mmap, MmapMut};
use object::Object;
use perftap_common::process::Pid;
use perftap_common::recording::copies;
use perftap_common::recording::frame::{Identity, Module};
use perftap_common::settings;

pub struct Located {
    /// Where the job had it, which is where its debug files are relative to.
    pub path: PathBuf,
    pub bytes: Mmap,
}

/// The module's own file, or else the copy of its symbols that an agent has left in one of `recordings`.
pub fn module(
    path: &[u8],
    identity: &Identity,
    seen_in: &BTreeSet<Pid>,
    recordings: &BTreeSet<PathBuf>,
) -> Result<Located, String> {
    if *identity == Identity::Unknown {
        return Err("its file was replaced or removed while the job ran".into());
    }
    let path = PathBuf::from(OsStr::from_bytes(path));
    let bytes = if path == Path::new(Module::VDSO) {
        own_vdso().filter(|bytes| matches!(identity, Identity::BuildId(id) if has_build_id(bytes, id)))
    } else {
        // A process that still runs can give a file that has been deleted, or is in a container.
        let through_process = seen_in.iter().flat_map(|pid| {
            let process = PathBuf::from(format!("/proc/{pid}"));
            let mapped = std::fs::read_dir(process.join("map_files"))
                .into_iter()
                .flatten()
                .flatten()
                .map(|e| e.path());
            let in_its_root = process.join("root").join(path.strip_prefix("/").unwrap_or(&path));
            [in_its_root, process.join("exe")].into_iter().chain(mapped)
        });
        let mut candidates = [path.clone()].into_iter().chain(through_process);
        let copy = || recordings.iter().find_map(|recording| open_copy(recording, identity));
        match candidates.find_map(|candidate| open_if(&candidate, identity)) {
            // Stripping a file leaves its build id as it was.
            Some(own) if !has_symbol_table(&own) => {
                copy().filter(|copy| has_symbol_table(copy)).or(Some(own))
            }
            own => own.or_else(copy),
        }
    };
    let why = match path.metadata() {
        Ok(_) => {
            "the file that is there now is not the one that the job ran, and the recording has no copy \
             of its symbols; put that one back and report again"
        }
        Err(_) => {
            "its file is not here, and the recording has no copy of its symbols; report once on the machine that ran the job"
        }
    };
    Ok(Located { bytes: bytes.ok_or(why)?, path })
}

fn open_if(path: &Path, identity: &Identity) -> Option<Mmap> {
    let (file, bytes) = map(path)?;
    let is_it = match identity {
        Identity::BuildId(id) => has_build_id(&bytes, id),
        _ => Identity::of_file(&file.metadata().ok()?) == *identity,
    };
    is_it.then_some(bytes)
}

fn open_copy(recording: &Path, identity: &Identity) -> Option<Mmap> {
    let path = copies::directory(recording).join(copies::file_name(identity)?);
    match identity {
        Identity::BuildId(_) => open_if(&path, identity),
        // Only its name says which file it is a copy of.
        _ => map(&path).map(|(_, bytes)| bytes),
    }
}

fn has_symbol_table(bytes: &[u8]) -> bool {
    object::File::parse(bytes).is_ok_and(|file| file.symbol_table().is_some())
}

fn map(path: &Path) -> Option<(File, Mmap)> {
    let file = crate::support::files::open_regular(path).ok()?.into_inner();
    // SAFETY: a file that is rewritten meanwhile gives a parser wrong bytes, which it checks, and a
    // truncated one a SIGBUS. That is accepted here, where it cannot reach a job.
    let bytes = unsafe { Mmap::map(&file) }.ok()?;
    Some((file, bytes))
}

fn has_build_id(bytes: &[u8], id: &[u8]) -> bool {
    object::File::parse(bytes).is_ok_and(|file| file.build_id().is_ok_and(|found| found == Some(id)))
}

fn own_vdso() -> Option<Mmap> {
    let maps = std::fs::read("/proc/self/maps").ok()?;
    let maps = String::from_utf8_lossy(&maps);
    let (start, end) =
        maps.lines().find(|line| line.ends_with(Module::VDSO))?.split(' ').next()?.split_once('-')?;
    let (start, end) = (u64::from_str_radix(start, 16).ok()?, u64::from_str_radix(end, 16).ok()?);
    let mut bytes = MmapMut::map_anon((end - start) as usize).ok()?;
    File::open("/proc/self/mem").ok()?.read_exact_at(&mut bytes, start).ok()?;
    bytes.make_read_only().ok()
}

fn debug_directories() -> Vec<PathBuf> {
    let chosen = std::env::var_os(settings::DEBUG_DIRS).unwrap_or_default();
    std::env::split_paths(&chosen).filter(|path| path.is_dir()).chain(["/usr/lib/debug".into()]).collect()
}

pub fn hex(build_id: &[u8]) -> String {
    build_id.iter().map(|byte| format!("{byte:02x}")).collect()
}

fn by_build_id(id: &[u8]) -> Option<Mmap> {
    let hex = hex(id);
    let relative = format!(".build-id/{}/{}.debug", hex.get(..2)?, hex.get(2..)?);
    debug_directories().iter().find_map(|root| open_if(&root.join(&relative), &Identity::BuildId(id.into())))
}

/// The separate debug file of `file`, by its build id or its debug link.
pub fn debug_file(file: &object::File<'_>, path: &Path) -> Option<Mmap> {
    let id = file.build_id().ok().flatten();
    id.and_then(by_build_id).or_else(|| {
        let (name, checksum) = file.gnu_debuglink().ok()??;
        let beside = path.parent()?;
        let mirrored = debug_directories()
            .into_iter()
            .flat_map(|root| [root.join(beside.strip_prefix("/").unwrap_or(beside)), root]);
        [beside.into(), beside.join(".debug")].into_iter().chain(mirrored).find_map(|directory: PathBuf| {
            let candidate = directory.join(OsStr::from_bytes(name));
            let (_, bytes) = map(&candidate).filter(|_| candidate != path)?;
            id.map_or_else(|| crc32fast::hash(&bytes) == checksum, |id| has_build_id(&bytes, id))
                .then_some(bytes)
        })
    })
}

/// The file that `dwz` has moved the shared parts of a package's debug files to.
pub fn supplement(debug: &object::File<'_>) -> Option<Mmap> {
    let (path, id) = debug.gnu_debugaltlink().ok()??;
    open_if(Path::new(OsStr::from_bytes(path)), &Identity::BuildId(id.into())).or_else(|| by_build_id(id))
}
