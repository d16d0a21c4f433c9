//! Numbers the sampled modules, holds their files open, and caches what is known about their addresses.

use std::fs::File;
use std::sync::Arc;

use perftap_common::process::Pid;
use perftap_common::recording::frame::{FileOffset, Identity, Location, Module};

use super::address_space::{MappedFile, Mapping};
use super::interner::Interner;
use super::module_files::{MappedContents, open_mapped};
use crate::kernel::Kernel;
use crate::perf::descriptor_pool::spare_descriptors;
use crate::proc::Address;
use crate::runtime::QuickMap;
use crate::unwind::{Arch, CodePoint, IndexedImage, Step};

/// A cache that reaches its limit is emptied, and its entries are worked out again as they are needed.
const MAX_CODE_POINTS: usize = 50_000;
const MAX_MODULES: usize = 4096;

pub struct ModuleCache {
    kernel: &'static dyn Kernel,
    /// Each module's number in the recording, by its path and its identity.
    numbers: QuickMap<(Vec<u8>, Identity), u32>,
    /// The open images by module number. An entry is `None` if the module's contents cannot be read.
    images: QuickMap<u32, Option<IndexedImage>>,
    /// The limit on `images`, each of which holds a descriptor.
    max_images: usize,
    /// The results of earlier lookups, by module number and offset.
    code_points: QuickMap<(u32, FileOffset), CodePoint>,
}

impl ModuleCache {
    pub fn new(kernel: &'static dyn Kernel) -> Self {
        Self {
            kernel,
            numbers: QuickMap::default(),
            images: QuickMap::default(),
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
        interner: &mut Interner,
    ) -> Option<CodePoint> {
        let module = (*file.module.get_or_init(|| self.add_module(pid, mapping, file, interner)))?;
        let offset = mapping.offset_of(address);
        if let Some(point) = self.code_points.get(&(module, offset)) {
            return Some(point.clone());
        }
        if !self.images.contains_key(&module) {
            self.reopen_image(module, pid, mapping, file);
        }
        let step = match &self.images[&module] {
            Some(image) => Step::in_module(Arch::NATIVE, image, offset),
            None => Step::frame_pointer(),
        };
        let point =
            CodePoint { location: interner.intern_location(Location::Native { module, offset }), step };
        if self.code_points.len() >= MAX_CODE_POINTS {
            self.code_points.clear();
        }
        self.code_points.insert((module, offset), point.clone());
        Some(point)
    }

    /// Returns the file of a sampled module, if it is still open.
    pub fn file(&self, module: &Module) -> Option<Arc<File>> {
        let number = self.numbers.get(&(module.path.clone(), module.identity.clone()))?;
        self.images.get(number)?.as_ref()?.image.file().cloned()
    }

    /// Opens a mapped file and returns its module number, or `None` if it is not an ELF file.
    fn add_module(
        &mut self,
        pid: Pid,
        mapping: &Mapping,
        file: &MappedFile,
        interner: &mut Interner,
    ) -> Option<u32> {
        let (image, identity) = match open_mapped(self.kernel, pid, mapping, file) {
            MappedContents::Elf(image, identity) => (Some(image), identity),
            MappedContents::Unavailable => (None, Identity::Unknown),
            MappedContents::NotElf => return None,
        };
        if self.numbers.len() >= MAX_MODULES {
            self.numbers.clear();
        }
        let module =
            *self.numbers.entry((file.path.clone(), identity)).or_insert_with_key(|(path, identity)| {
                interner.add_module(Module { path: path.clone(), identity: identity.clone(), seen_in: pid })
            });
        self.insert_image(module, image);
        Some(module)
    }

    /// Opens an image that has left the cache. The result is used only if it is still the same module.
    fn reopen_image(&mut self, module: u32, pid: Pid, mapping: &Mapping, file: &MappedFile) {
        let image = match open_mapped(self.kernel, pid, mapping, file) {
            MappedContents::Elf(image, identity) => {
                (self.numbers.get(&(file.path.clone(), identity)) == Some(&module)).then_some(image)
            }
            MappedContents::NotElf | MappedContents::Unavailable => None,
        };
        self.insert_image(module, image);
    }

    fn insert_image(&mut self, module: u32, image: Option<IndexedImage>) {
        if self.images.len() >= self.max_images {
            self.images.clear();
        }
        self.images.insert(module, image);
    }
}
