//! Finds the very file behind a mapping, whatever has happened to its path since.

use std::ffi::OsStr;
use std::fs::{File, Metadata};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::PathBuf;
use std::sync::Arc;

use perftap_common::clock;
use perftap_common::process::Pid;
use perftap_common::recording::frame::{FileOffset, Identity, Location, Module, changed_unix_ns};

use super::Address;
use super::interner::Interner;
use super::space::{MappedFile, Mapping, VDSO, parse_maps};
use crate::kernel::Kernel;
use crate::perf::descriptor_pool::spare_descriptors;
use crate::runtime::QuickMap;
use crate::unwind::image::{Image, Source};
use crate::unwind::{Place, Step};

/// Past this many addresses their rules are forgotten, and worked out again as they come up.
const MOST_PLACES: usize = 50_000;
const MOST_MODULES: usize = 4096;

pub struct Modules {
    kernel: &'static dyn Kernel,
    /// Each module's number, by its path and identity.
    numbers: QuickMap<(Vec<u8>, Identity), u32>,
    /// `None` where the module's contents are out of reach.
    images: QuickMap<u32, Option<Image>>,
    most_images: usize,
    places: QuickMap<(u32, FileOffset), Place>,
}

enum Found {
    Elf(Image, Identity),
    /// Some runtimes keep the code that they make in a file.
    NotElf,
    Nothing,
}

impl Modules {
    pub fn new(kernel: &'static dyn Kernel) -> Self {
        let most_images = spare_descriptors(kernel) / 2;
        Self {
            kernel,
            numbers: QuickMap::default(),
            images: QuickMap::default(),
            most_images,
            places: QuickMap::default(),
        }
    }

    /// `None` if the mapping is not of an ELF file.
    pub fn place(
        &mut self,
        pid: Pid,
        mapping: &Mapping,
        file: &MappedFile,
        address: Address,
        interner: &mut Interner,
    ) -> Option<Place> {
        let module = (*file.module.get_or_init(|| self.identify(pid, mapping, file, interner)))?;
        let offset = mapping.offset_of(address);
        if let Some(place) = self.places.get(&(module, offset)) {
            return Some(place.clone());
        }
        if !self.images.contains_key(&module) {
            let is_same = |identity| self.numbers.get(&(file.path.clone(), identity)) == Some(&module);
            let image = match find(self.kernel, pid, mapping, file) {
                Found::Elf(image, identity) => is_same(identity).then_some(image),
                Found::NotElf | Found::Nothing => None,
            };
            self.keep(module, image);
        }
        let step =
            self.images[&module].as_ref().map_or_else(Step::frame_pointer, |image| Step::at(image, offset));
        let place = Place { location: interner.location(Location::Native { module, offset }), step };
        if self.places.len() >= MOST_PLACES {
            self.places.clear();
        }
        self.places.insert((module, offset), place.clone());
        Some(place)
    }

    fn identify(
        &mut self,
        pid: Pid,
        mapping: &Mapping,
        file: &MappedFile,
        interner: &mut Interner,
    ) -> Option<u32> {
        let (image, identity) = match find(self.kernel, pid, mapping, file) {
            Found::Elf(image, identity) => (Some(image), identity),
            Found::Nothing => (None, Identity::Unknown),
            Found::NotElf => return None,
        };
        if self.numbers.len() >= MOST_MODULES {
            self.numbers.clear();
        }
        let module =
            *self.numbers.entry((file.path.clone(), identity)).or_insert_with_key(|(path, identity)| {
                interner.module(Module { path: path.clone(), identity: identity.clone(), seen_in: pid })
            });
        self.keep(module, image);
        Some(module)
    }

    /// The file of a sampled module, if it is still open.
    pub fn file(&self, module: &Module) -> Option<Arc<File>> {
        let number = self.numbers.get(&(module.path.clone(), module.identity.clone()))?;
        self.images.get(number)?.as_ref()?.file().cloned()
    }

    /// Each image holds a descriptor.
    fn keep(&mut self, module: u32, image: Option<Image>) {
        if self.images.len() >= self.most_images {
            self.images.clear();
        }
        self.images.insert(module, image);
    }
}

fn find(kernel: &dyn Kernel, pid: Pid, mapping: &Mapping, file: &MappedFile) -> Found {
    if file.path == VDSO {
        // It is the same in every process, and ours is always there to be read.
        // SAFETY: reads a value that the kernel gave this process at its start.
        let header = Address(unsafe { libc::getauxval(libc::AT_SYSINFO_EHDR) });
        return in_memory(kernel, "/proc/thread-self/mem", header);
    }
    let seen_unix_ns = clock::unix_ns().saturating_sub(clock::monotonic_ns().saturating_sub(file.seen_ns));
    for path in paths_to(pid, &file.path) {
        if let Some((opened, metadata)) = open_inode(path, file.inode) {
            // Rewritten in place, or a new file with the old one's number: the old bytes are gone.
            return if changed_unix_ns(&metadata) > seen_unix_ns {
                Found::Nothing
            } else {
                on_disk(opened, &metadata)
            };
        }
    }
    // The path has another file now, but the process still holds the old one.
    let mapped = format!("/proc/{pid}/map_files/{:x}-{:x}", mapping.start.0, mapping.end.0);
    if let Some((opened, metadata)) =
        [format!("/proc/{pid}/exe"), mapped].into_iter().find_map(|path| open_inode(path.into(), file.inode))
    {
        return on_disk(opened, &metadata);
    }
    let maps = kernel.read(&format!("/proc/{pid}/maps")).unwrap_or_default();
    let lines: Vec<_> =
        parse_maps(&maps).filter(|line| line.inode == file.inode && line.start <= mapping.start).collect();
    let is_still_mapped = lines.last().is_some_and(|line| mapping.start < line.end);
    match lines.iter().rfind(|line| line.offset == FileOffset(0)) {
        Some(first) if is_still_mapped => in_memory(kernel, &format!("/proc/{pid}/mem"), first.start),
        _ => Found::Nothing,
    }
}

/// A path that a process has mapped, below our root and below the process's.
pub fn paths_to(pid: Pid, path: &[u8]) -> [PathBuf; 2] {
    let path = OsStr::from_bytes(path);
    let mut in_its_root = std::ffi::OsString::from(format!("/proc/{pid}/root"));
    in_its_root.push(path);
    [path.into(), in_its_root.into()]
}

pub fn open_inode(path: PathBuf, inode: u64) -> Option<(File, Metadata)> {
    open_if(path, |metadata| metadata.ino() == inode)
}

/// Opens a regular file that `is_wanted`.
pub fn open_if(path: PathBuf, is_wanted: impl Fn(&Metadata) -> bool) -> Option<(File, Metadata)> {
    let is_it = |metadata: &Metadata| metadata.is_file() && is_wanted(metadata);
    // Looked at before it is opened, since opening a device or a FIFO can have effects.
    path.metadata().ok().filter(is_it)?;
    let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path).ok()?;
    let metadata = file.metadata().ok().filter(is_it)?;
    Some((file, metadata))
}

fn on_disk(file: File, metadata: &Metadata) -> Found {
    identified(Source::File(Arc::new(file)), Identity::of_file(metadata))
}

fn in_memory(kernel: &dyn Kernel, memory: &str, header: Address) -> Found {
    kernel
        .open(memory)
        .map_or(Found::Nothing, |memory| identified(Source::Memory { memory, header }, Identity::Unknown))
}

fn identified(source: Source, without_build_id: Identity) -> Found {
    Image::new(source).map_or(Found::NotElf, |image| {
        let identity = image.build_id().map_or(without_build_id, Identity::BuildId);
        Found::Elf(image, identity)
    })
}
