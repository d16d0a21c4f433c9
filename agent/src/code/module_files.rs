//! Opens the very file behind a mapping, whatever has happened to its path since it was mapped.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File, Metadata};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::PathBuf;
use std::sync::Arc;

use nix::sys::statfs::{OVERLAYFS_SUPER_MAGIC, fstatfs};
use perftap_common::clock;
use perftap_common::process::Pid;
use perftap_common::recording::frame::{FileOffset, Identity, changed_unix_ns};

use super::address_space::{MappedFile, Mapping, VDSO, parse_maps};
use super::held_file::HeldFile;
use crate::kernel::Kernel;
use crate::proc::Address;
use crate::unwind::IndexedImage;
use crate::unwind::image::{Image, ImageSource};

/// File times come from a clock that advances once per tick, so they can be this much too early.
pub const FILE_CLOCK_LAG_NS: u64 = 10_000_000;

/// Only this many of a process's descriptors are searched for a file that has no name.
const MAX_SEARCHED_DESCRIPTORS: usize = 1024;

/// What was found behind a mapping.
pub enum MappedContents {
    Elf(IndexedImage, Identity),
    /// The file is not an ELF file. Some runtimes keep their generated code in such a file.
    NotElf,
    /// The bytes that were mapped cannot be read any more.
    Unavailable,
}

/// The outcome of a search for the file of a mapping.
pub enum FoundFile {
    Elf(HeldFile),
    NotElf,
    /// The file may have been rewritten since the time in question.
    Changed,
    Absent,
}

/// Opens what `mapping` maps now: its file, or else its image in the process's memory.
pub fn open_mapped(kernel: &dyn Kernel, pid: Pid, mapping: &Mapping, file: &MappedFile) -> MappedContents {
    find_file(kernel, pid, mapping, file, clock::monotonic_ns()).open(kernel, pid, mapping, file)
}

/// Finds a file with the bytes that `mapping` had at `time_ns`: by its path, or through the process's links.
pub fn find_file(
    kernel: &dyn Kernel,
    pid: Pid,
    mapping: &Mapping,
    file: &MappedFile,
    time_ns: u64,
) -> FoundFile {
    if file.path == VDSO {
        return FoundFile::Absent;
    }
    // A mapping shows what is in its file at each moment. So only a later change matters, which may be a rewrite
    // in place, or a new file with the old inode number.
    let limit_ns = file.seen_ns.max(time_ns.saturating_sub(FILE_CLOCK_LAG_NS));
    let limit_unix_ns = clock::unix_ns().saturating_sub(clock::monotonic_ns().saturating_sub(limit_ns));
    let mut is_changed = false;
    for path in paths_to(pid, &file.path) {
        let Some((opened, metadata)) = open_if(path, |_| true) else { continue };
        // An overlay may give the mapping and the path different inode numbers, and a file that is rewritten
        // there keeps its number while the process keeps the old bytes.
        let is_on_overlay =
            fstatfs(&opened).is_ok_and(|found| found.filesystem_type() == OVERLAYFS_SUPER_MAGIC);
        let in_memory = if is_on_overlay { image_in_memory(kernel, pid, mapping, file).ok() } else { None };
        if in_memory.is_none() && metadata.ino() != file.number.inode {
            continue;
        }
        if changed_unix_ns(&metadata) > limit_unix_ns {
            // A time in the future, as from a file server whose clock is ahead, would be tried again at every frame.
            is_changed |=
                metadata.ino() == file.number.inode && changed_unix_ns(&metadata) <= clock::unix_ns();
            continue;
        }
        let found = FoundFile::of(opened, &metadata);
        match (&found, in_memory) {
            (FoundFile::Elf(held), Some(mapped))
                if held.image().is_none_or(|own| !is_same(&own, &mapped)) => {}
            (FoundFile::NotElf, Some(_)) => {}
            _ => return found,
        }
        // The process's links would lead to the rewritten file too.
        if metadata.ino() == file.number.inode {
            return FoundFile::Absent;
        }
    }
    // Nobody can write to a program while it runs.
    let mut found = open_inode(format!("/proc/{pid}/exe").into(), file.number.inode);
    if found.is_none() {
        if is_changed {
            return FoundFile::Changed;
        }
        let link = format!("/proc/{pid}/map_files/{:x}-{:x}", mapping.start.0, mapping.end.0);
        found = open_inode(link.into(), file.number.inode).or_else(|| open_by_descriptor(kernel, pid, file));
    }
    found.map_or(FoundFile::Absent, |(opened, metadata)| FoundFile::of(opened, &metadata))
}

impl FoundFile {
    fn of(file: File, metadata: &Metadata) -> Self {
        HeldFile::identify(Arc::new(file), metadata).map_or(Self::NotElf, Self::Elf)
    }

    /// Opens the file's image. If there is no file, it reads the one in the process's memory.
    pub fn open(
        &self,
        kernel: &dyn Kernel,
        pid: Pid,
        mapping: &Mapping,
        file: &MappedFile,
    ) -> MappedContents {
        let image = match self {
            Self::Elf(held) => held.image().ok_or(NoImage::Unreadable),
            Self::NotElf => Err(NoImage::NotElf),
            Self::Changed => Err(NoImage::Unreadable),
            Self::Absent => image_in_memory(kernel, pid, mapping, file),
        };
        match image {
            Ok(image) => {
                let identity = match self {
                    Self::Elf(held) => held.identity.clone(),
                    _ => image.build_id().map_or(Identity::Unknown, Identity::BuildId),
                };
                MappedContents::Elf(IndexedImage::new(image), identity)
            }
            Err(NoImage::NotElf) => MappedContents::NotElf,
            Err(NoImage::Unreadable) => MappedContents::Unavailable,
        }
    }
}

/// The reason why a mapping has no ELF image.
enum NoImage {
    NotElf,
    Unreadable,
}

/// Opens the image of a file as the process has it in its memory.
fn image_in_memory(
    kernel: &dyn Kernel,
    pid: Pid,
    mapping: &Mapping,
    file: &MappedFile,
) -> Result<Image, NoImage> {
    let open = |path: &str, header| {
        let memory = kernel.open(path).map_err(|_| NoImage::Unreadable)?;
        Image::open(ImageSource::Memory { memory, header }).ok_or(NoImage::NotElf)
    };
    if file.path == VDSO {
        // The vDSO is the same in every process, and our own can always be read.
        // SAFETY: the call only reads a value that the kernel gave this process at its start.
        return open("/proc/thread-self/mem", Address(unsafe { libc::getauxval(libc::AT_SYSINFO_EHDR) }));
    }
    let mut image = open(&format!("/proc/{pid}/mem"), find_mapped_header(kernel, pid, mapping, file)?)?;
    image.place_by_code(mapping.start, mapping.offset);
    Ok(image)
}

/// Returns the address of the file's first page in the process, if `mapping` is still in place.
fn find_mapped_header(
    kernel: &dyn Kernel,
    pid: Pid,
    mapping: &Mapping,
    file: &MappedFile,
) -> Result<Address, NoImage> {
    let maps = kernel.read(&format!("/proc/{pid}/maps")).unwrap_or_default();
    let (mut header, mut is_in_place) = (None, false);
    for line in
        parse_maps(&maps).filter(|line| line.file.inode == file.number.inode && line.start <= mapping.start)
    {
        if line.offset == FileOffset(0) {
            header = Some(line.start);
        }
        // Code that was moved to huge pages begins where the file's own mapping ends.
        is_in_place = mapping.start <= line.end;
    }
    // The loader maps the first page of every module.
    if is_in_place { header.ok_or(NoImage::NotElf) } else { Err(NoImage::Unreadable) }
}

/// Whether two images have the same build id and the same layout.
fn is_same(one: &Image, other: &Image) -> bool {
    object::bytes_of(&one.header) == object::bytes_of(&other.header)
        && object::bytes_of_slice(&one.segments) == object::bytes_of_slice(&other.segments)
        && one.build_id() == other.build_id()
}

/// Opens a mapped file that its process goes on writing.
pub fn open_by_any_name(kernel: &dyn Kernel, pid: Pid, file: &MappedFile) -> Option<File> {
    let by_path = paths_to(pid, &file.path).into_iter().find_map(|path| open_inode(path, file.number.inode));
    Some(by_path.or_else(|| open_by_descriptor(kernel, pid, file))?.0)
}

/// Opens a memfd or a removed file through a descriptor that the process has kept.
fn open_by_descriptor(kernel: &dyn Kernel, pid: Pid, file: &MappedFile) -> Option<(File, Metadata)> {
    let descriptors = kernel.list(&format!("/proc/{pid}/fd")).ok()?;
    descriptors.into_iter().take(MAX_SEARCHED_DESCRIPTORS).find_map(|descriptor| {
        let link = PathBuf::from(format!("/proc/{pid}/fd/{descriptor}"));
        // An inode number alone could be that of a file on another file system.
        fs::read_link(&link).ok().filter(|target| target.as_os_str().as_bytes().starts_with(&file.path))?;
        open_inode(link, file.number.inode)
    })
}

/// Returns the two ways to a path that a process has mapped: below our root, and below the process's.
pub fn paths_to(pid: Pid, path: &[u8]) -> [PathBuf; 2] {
    let path = OsStr::from_bytes(path);
    let mut below_its_root = OsString::from(format!("/proc/{pid}/root"));
    below_its_root.push(path);
    [path.into(), below_its_root.into()]
}

/// Opens `path` if it is a regular file with that inode number.
pub fn open_inode(path: PathBuf, inode: u64) -> Option<(File, Metadata)> {
    open_if(path, |metadata| metadata.ino() == inode)
}

/// Opens `path` if it is a regular file that passes `is_wanted`.
pub fn open_if(path: PathBuf, is_wanted: impl Fn(&Metadata) -> bool) -> Option<(File, Metadata)> {
    let is_wanted_file = |metadata: &Metadata| metadata.is_file() && is_wanted(metadata);
    // The path is checked before it is opened too, because opening a device or a FIFO can have effects.
    path.metadata().ok().filter(is_wanted_file)?;
    let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path).ok()?;
    let metadata = file.metadata().ok().filter(is_wanted_file)?;
    Some((file, metadata))
}
