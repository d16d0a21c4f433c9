//! The buffers that an agent has handed to its job. They outlive any one measurement.

use perftap_common::process::ProcessId;

use super::gpu::SharedTracers;
use super::regions::SharedRegistry;

#[derive(Default)]
pub struct Registries {
    pub regions: SharedRegistry,
    pub tracers: SharedTracers,
}

impl Registries {
    /// Releases the buffers of processes that now have a nearer agent, so that they move to it. `root` is this agent's
    /// process, and `others` are the processes that have agents of their own.
    pub fn release_to_nearer_agents(&self, root: ProcessId, others: &[ProcessId]) {
        self.regions.lock().release_to_nearer_agents(root, others);
        self.tracers.lock().release_to_nearer_agents(root, others);
    }
}
