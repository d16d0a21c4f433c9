//! Numbers the sampled addresses of the kernel.

use perftap_common::process::Pid;
use perftap_common::recording::frame::{FileOffset, Identity, Location, Module};

use super::interner::Interner;
use crate::kernel::Kernel;
use crate::proc::Address;
use crate::runtime::QuickMap;

/// A cache that reaches its limit is emptied, and its addresses get new numbers as they come up.
const MAX_LOCATIONS: usize = 50_000;

#[derive(Default)]
pub struct KernelCode {
    /// The number of the module that stands for the kernel, once a sample has needed it.
    module: Option<u32>,
    /// The interner's own table has entries of several times this size, and its lookups miss the CPU's caches.
    locations: QuickMap<u64, u32>,
}

impl KernelCode {
    /// Returns the number of an address's location.
    #[inline]
    pub fn location(&mut self, kernel: &dyn Kernel, address: Address, interner: &mut Interner) -> u32 {
        match self.locations.get(&address.0) {
            Some(location) => *location,
            None => self.add_location(kernel, address, interner),
        }
    }

    fn add_location(&mut self, kernel: &dyn Kernel, address: Address, interner: &mut Interner) -> u32 {
        let module = *self.module.get_or_insert_with(|| {
            let boot_id = kernel.read_text("/proc/sys/kernel/random/boot_id");
            let identity = boot_id.map_or(Identity::Unknown, |id| Identity::Boot(id.trim().into()));
            interner.add_module(Module { path: Module::KERNEL.into(), identity, seen_in: Pid(0) })
        });
        if self.locations.len() >= MAX_LOCATIONS {
            self.locations.clear();
        }
        let location = interner.add_location(Location::Native { module, offset: FileOffset(address.0) });
        self.locations.insert(address.0, location);
        location
    }
}
