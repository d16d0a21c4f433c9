//! Numbers the names, devices and sites of one trace, and collects those that the agent does not have yet.

use std::hash::Hash;

use foldhash::HashMap;
use perftap_common::process::Tid;
use perftap_common::recording::gpu_trace::{CallSite, Definitions, Device, WorkKind, WorkSite};

use super::backend::Kind;
use super::recorder::Call;

/// These bound the memory of a job that makes up new names for ever. All the tables must also fit in the ring at once.
const MAX_NAME_BYTES: usize = 2 << 20;
const MAX_SITES: usize = 1 << 15;

const OTHER_NAMES: &str = "[other names]";

#[derive(Default)]
pub struct Tables {
    names: HashMap<Box<str>, u32>,
    name_bytes: usize,
    /// The back end's keys, each at its device's number.
    pub devices: Vec<u64>,
    queues: HashMap<(u64, u64), u32>,
    call_sites: HashMap<CallSite, u32>,
    work_sites: HashMap<WorkSite, u32>,
    pub new: Definitions,
    /// Whether some name or site has been replaced by a vaguer one.
    pub is_full: bool,
}

impl Tables {
    pub fn name(&mut self, mut name: &str) -> u32 {
        if let Some(number) = self.names.get(name) {
            return *number;
        }
        if self.name_bytes > MAX_NAME_BYTES {
            (name, self.is_full) = (OTHER_NAMES, true);
        }
        let number = self.names.len() as u32;
        *self.names.entry(name.into()).or_insert_with(|| {
            self.name_bytes += name.len() + size_of::<Box<str>>();
            self.new.names.push(name.into());
            number
        })
    }

    pub fn device(&mut self, key: u64, describe: impl FnOnce() -> Device) -> u32 {
        let number = self.devices.iter().position(|known| *known == key).unwrap_or_else(|| {
            self.devices.push(key);
            self.new.devices.push(describe());
            self.devices.len() - 1
        });
        number as u32
    }

    /// A job that keeps making queues has its later ones numbered as one.
    pub fn queue(&mut self, device: u64, queue: u64) -> u32 {
        let next = self.queues.len() as u32;
        match self.queues.get(&(device, queue)) {
            Some(number) => *number,
            None if self.queues.len() == MAX_SITES / 8 => next,
            None => *self.queues.entry((device, queue)).or_insert(next),
        }
    }

    pub fn call_site(&mut self, call: &Call, is_wait: bool) -> u32 {
        let name = self.name(call.function.name);
        let region = call.region.as_deref().map(|path| self.name(path));
        let mut site = CallSite { name, tid: call.tid, region, is_wait };
        if self.call_sites.len() >= MAX_SITES && !self.call_sites.contains_key(&site) {
            (site.tid, site.region, self.is_full) = (Tid(0), None, true);
        }
        intern(&mut self.call_sites, &mut self.new.call_sites, site)
    }

    pub fn work_site(&mut self, kind: &Kind, device: u32, queue: u32, call: Option<u32>) -> u32 {
        let kind = match *kind {
            Kind::Kernel(ref name) => WorkKind::Kernel { name: self.name(name) },
            Kind::Copy { kind, is_pageable } => WorkKind::Copy { kind, is_pageable },
        };
        let mut site = WorkSite { kind, device, queue, call };
        if self.work_sites.len() >= MAX_SITES && !self.work_sites.contains_key(&site) {
            (site.queue, site.call, self.is_full) = (0, None, true);
        }
        intern(&mut self.work_sites, &mut self.new.work_sites, site)
    }
}

fn intern<T: Copy + Eq + Hash>(numbers: &mut HashMap<T, u32>, new: &mut Vec<T>, entry: T) -> u32 {
    let next = numbers.len() as u32;
    *numbers.entry(entry).or_insert_with(|| {
        new.push(entry);
        next
    })
}
