//! Starts the readers, and gives each sample ring to the reader on the CPU where its samples are taken.

use std::os::fd::AsRawFd;
use std::time::Duration;

use perftap_common::process::Tid;

use super::reader::{Reader, Surroundings};
use super::reading::Reading;
use crate::perf::record::Task;
use crate::perf::rings::RingSet;

/// A sample reaches its reader well within this time, unless the reader cannot get the CPU.
const READING_DELAY: Duration = Duration::from_micros(100);

pub struct Readers {
    surroundings: Surroundings,
    readers: Vec<Reader>,
    /// The CPUs on which no reader can be had.
    pub unserved_cpus: Vec<u32>,
    /// The threads that have been started since the owner last emptied this.
    pub new_threads: Vec<Tid>,
}

impl Readers {
    pub fn new(surroundings: Surroundings) -> Self {
        Self { surroundings, readers: Vec::new(), unserved_cpus: Vec::new(), new_threads: Vec::new() }
    }

    /// Gives the sample ring of each CPU to a reader there.
    pub fn serve_cpus(&mut self, rings: &mut RingSet) {
        let mut taken = Vec::new();
        for (cpu, ring, peeker) in rings.cpu_sample_rings() {
            if let Some(reader) = self.reader_on(cpu)
                && self.readers[reader].add_ring(ring, peeker).is_ok()
            {
                taken.push(ring.as_raw_fd());
            }
        }
        rings.polled_elsewhere.append(&mut taken);
    }

    /// Gives the sample rings of a thread that has its own to the reader on `cpu`.
    pub fn serve_thread(&mut self, task: Task, cpu: u32, rings: &mut RingSet) {
        let Some(rings) = &mut rings.by_thread else { return };
        if self.unserved_cpus.contains(&cpu) {
            return;
        }
        for (ring, peeker) in rings.prompt_sample_rings(task) {
            match self.readers.iter().find(|reader| reader.has_ring(ring)) {
                Some(reader) if reader.cpu == cpu => continue,
                Some(reader) => reader.remove_ring(ring),
                None => {}
            }
            if let Some(reader) = self.reader_on(cpu) {
                // If this fails the thread's samples are marked as unread, and the next one tries again.
                let _ = self.readers[reader].add_ring(ring, peeker);
            }
        }
    }

    /// Returns the index of the reader on `cpu`. An idle reader is moved there before a new one is started, so
    /// that there are no more readers than threads that run Python.
    fn reader_on(&mut self, cpu: u32) -> Option<usize> {
        if let Some(index) = self.readers.iter().position(|reader| reader.cpu == cpu) {
            return Some(index);
        }
        let index = self.readers.iter().position(Reader::is_idle).or_else(|| {
            let reader = Reader::start(self.surroundings.clone()).ok()?;
            self.new_threads.push(reader.tid);
            self.readers.push(reader);
            Some(self.readers.len() - 1)
        });
        let index = index.filter(|index| self.readers[*index].pin(cpu).is_ok());
        if index.is_none() {
            self.unserved_cpus.push(cpu);
        }
        index
    }

    /// Returns the readings of the samples that have been taken so far.
    pub fn take_readings(&self) -> Vec<Reading> {
        let mut readings = Vec::new();
        let mut late = Vec::new();
        for reader in &self.readers {
            if reader.take_readings(&mut readings) {
                late.push(reader);
            }
        }
        if !late.is_empty() {
            std::thread::sleep(READING_DELAY);
        }
        for reader in late {
            reader.take_readings(&mut readings);
        }
        readings
    }
}
