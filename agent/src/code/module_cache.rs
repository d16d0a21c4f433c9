//! Numbers the sampled modules, holds their files open, and caches what is known about their addresses.

use perftap_common::process::Pid;
use perftap_common::recording::frame::{FileOffset, Identity, Location, Module};

use super::address_space::{MappedFile, Mapping};
use super::held_file::HeldFile;
use super::interner::Interner;
use super::module_files::{FoundFile, MappedContents, find_file};
use super::recent_files::RecentFiles;
use crate::kernel::Kernel;
use crate::perf::descriptor_pool::spare_descriptors;
use crate::proc::Address;
use crate::runtime::QuickMap;
use crate::unwind::{Arch, CodePoint, IndexedImage, PlainPoint, Step};

/// A cache that reaches its limit is emptied, and its entries are worked out again as they are needed.
const MAX_CODE_POINTS: usize = 50_000;
const MAX_MODULES: usize = 4096;

pub struct ModuleCache {
    kernel: &'static dyn Kernel,
    /// Each module's number in the recording, by its path and its identity.
    numbers: QuickMap<(Vec<u8>, Identity), u32>,
    /// The open images by module number. An entry is `None` if the module's contents cannot be read.
    images: QuickMap<u32, Option<IndexedImage>>,
    /// The files of `images`. An image that is read from a process's memory has none.
    files: QuickMap<u32, HeldFile>,
    pub recent_files: RecentFiles,
    /// The limit on `images`, each of which holds a descriptor.
    max_images: usize,
    /// The results of earlier lookups, by module number and offset.
    code_points: QuickMap<(u32, FileOffset), CachedPoint>,
}

pub struct CachedPoint {
    point: CodePoint,
    /// This is `None` unless the step is plain.
    pub plain: Option<PlainPoint>,
}

impl ModuleCache {
    pub fn new(kernel: &'static dyn Kernel) -> Self {
        Self {
            kernel,
            numbers: QuickMap::default(),
            images: QuickMap::default(),
            files: QuickMap::default(),
            recent_files: RecentFiles::new(spare_descriptors(kernel) / 8),
            max_images: spare_descriptors(kernel) / 2,
            code_points: QuickMap::default(),
        }
    }

    /// Looks up an address in a mapping of `file`. Returns `None` if that is not an ELF file.
    pub fn look_up(
        &mut self,
        pid: Pid,
        mapping: &Mapping,
        file: &MappedFile,
        address: Address,
        time_ns: u64,
        interner: &mut Interner,
    ) -> Option<CodePoint> {
        let module = match file.module.get() {
            Some(module) => (*module)?,
            None => self.add_module(pid, mapping, file, time_ns, interner)?,
        };
        let offset = mapping.offset_of(address);
        if let Some(cached) = self.cached(module, offset) {
            return Some(cached.point.clone());
        }
        if !self.images.contains_key(&module) {
            self.reopen_image(module, pid, mapping, file, time_ns);
        }
        let step = match &self.images[&module] {
            Some(image) => Step::in_module(Arch::NATIVE, image, offset),
            None => Step::frame_pointer(),
        };
        let point = CodePoint { location: interner.add_location(Location::Native { module, offset }), step };
        if self.code_points.len() >= MAX_CODE_POINTS {
            self.code_points.clear();
        }
        let plain = PlainPoint::of(Arch::NATIVE, point.location, &point.step);
        self.code_points.insert((module, offset), CachedPoint { point: point.clone(), plain });
        Some(point)
    }

    /// Returns the result of an earlier lookup, if there has been one.
    #[inline]
    pub fn cached(&self, module: u32, offset: FileOffset) -> Option<&CachedPoint> {
        self.code_points.get(&(module, offset))
    }

    /// Reads up to `length` bytes at an offset in a module, if its image is open.
    pub fn read(&self, module: u32, offset: FileOffset, length: u64) -> Option<Vec<u8>> {
        let image = &self.images.get(&module)?.as_ref()?.image;
        image.read(image.link_address(offset)?, length)
    }

    /// Returns the file of a sampled module, if it is still open.
    pub fn file(&self, module: &Module) -> Option<HeldFile> {
        let number = self.numbers.get(&(module.path.clone(), module.identity.clone()))?;
        self.files.get(number).cloned()
    }

    /// Opens a mapped file and returns its module number, or `None` if it is not an ELF file.
    fn add_module(
        &mut self,
        pid: Pid,
        mapping: &Mapping,
        file: &MappedFile,
        time_ns: u64,
        interner: &mut Interner,
    ) -> Option<u32> {
        let found = match self.recent_files.get(file) {
            Some(held) => FoundFile::Elf(held.clone()),
            None => find_file(self.kernel, pid, mapping, file, time_ns),
        };
        let (image, identity) = match found.open(self.kernel, pid, mapping, file) {
            MappedContents::Elf(image, identity) => (Some(image), identity),
            MappedContents::Unavailable if !file.is_memfd() => (None, Identity::Unknown),
            MappedContents::Unavailable | MappedContents::NotElf => return *file.module.get_or_init(|| None),
        };
        if self.numbers.len() >= MAX_MODULES {
            self.numbers.clear();
        }
        let module =
            *self.numbers.entry((file.path.clone(), identity)).or_insert_with_key(|(path, identity)| {
                interner.add_module(Module { path: path.clone(), identity: identity.clone(), seen_in: pid })
            });
        self.insert_image(module, image);
        // A file that has changed since this sample is still right for the samples after the change.
        if !matches!(found, FoundFile::Changed) {
            file.module.get_or_init(|| Some(module));
        }
        if let FoundFile::Elf(held) = found {
            self.files.insert(module, held);
        }
        Some(module)
    }

    /// Opens an image that has left the cache. The result is used only if it is still the same module.
    fn reopen_image(&mut self, module: u32, pid: Pid, mapping: &Mapping, file: &MappedFile, time_ns: u64) {
        let found = find_file(self.kernel, pid, mapping, file, time_ns);
        let MappedContents::Elf(image, identity) = found.open(self.kernel, pid, mapping, file) else {
            return self.insert_image(module, None);
        };
        let is_same = self.numbers.get(&(file.path.clone(), identity)) == Some(&module);
        self.insert_image(module, is_same.then_some(image));
        if is_same && let FoundFile::Elf(held) = found {
            self.files.insert(module, held);
        }
    }

    fn insert_image(&mut self, module: u32, image: Option<IndexedImage>) {
        if self.images.len() >= self.max_images {
            self.images.clear();
            self.files.clear();
        }
        self.images.insert(module, image);
    }
}
