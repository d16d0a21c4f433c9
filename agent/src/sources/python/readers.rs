//! Starts the readers, and gives each sample ring to the reader on the CPU where its samples are taken.

use std::os::fd::AsRawFd;
use std::time::Duration;

use perftap_common::process::Tid;

use super::reader::{Reader, ReaderSetup};
use super::reading::Reading;
use crate::perf::record::Task;
use crate::perf::rings::RingSet;
use crate::perf::thread_rings::ThreadRings;

/// A sample reaches its reader well within this time, unless the reader cannot get the CPU.
const READING_DELAY: Duration = Duration::from_micros(100);

pub struct Readers {
    setup: ReaderSetup,
    readers: Vec<Reader>,
    /// The CPUs whose own rings have a reader.
    served_cpus: Vec<u32>,
    /// The CPUs on which no reader can be had.
    pub unserved_cpus: Vec<u32>,
    /// The threads that have been started since the owner last emptied this.
    pub new_threads: Vec<Tid>,
}

impl Readers {
    pub fn new(setup: ReaderSetup) -> Self {
        Self {
            setup,
            readers: Vec::new(),
            served_cpus: Vec::new(),
            unserved_cpus: Vec::new(),
            new_threads: Vec::new(),
        }
    }

    /// Whether there is nothing to be done for samples on `cpu`, whichever thread they are of.
    pub fn is_settled(&self, cpu: u32) -> bool {
        self.served_cpus.contains(&cpu) || self.unserved_cpus.contains(&cpu)
    }

    /// Has the reader on `cpu` woken by the samples of a thread that runs there.
    pub fn serve(&mut self, task: Task, cpu: u32, rings: &mut RingSet) {
        if self.is_settled(cpu) {
            return;
        }
        if let Some(rings) = &mut rings.by_thread {
            return self.serve_thread(task, cpu, rings);
        }
        if let Some((ring, peeker)) = rings.sample_ring_of(cpu)
            && let Some(reader) = self.reader_on(cpu)
            && self.readers[reader].add_ring(ring, peeker).is_ok()
        {
            let descriptor = ring.as_raw_fd();
            rings.polled_elsewhere.push(descriptor);
            self.served_cpus.push(cpu);
        }
    }

    fn serve_thread(&mut self, task: Task, cpu: u32, rings: &mut ThreadRings) {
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
            let reader = Reader::start(self.setup.clone()).ok()?;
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
