//! The GPUs of this node, whoever has made them.

use super::amdgpu;
use super::nvml::{self, Nvml};
use super::reading::GpuReading;

pub struct Devices {
    nvml: Result<Nvml, String>,
}

impl Devices {
    /// Returns whether the node may have a GPU, without touching any.
    pub fn may_exist() -> bool {
        amdgpu::has_device() || nvml::is_installed()
    }

    pub fn open() -> Self {
        Self { nvml: Nvml::open() }
    }

    pub fn read_all(&self) -> Vec<GpuReading> {
        let mut readings = amdgpu::read_all();
        if let Ok(nvml) = &self.nvml {
            readings.extend(nvml.read_all());
        }
        readings
    }

    /// Returns what to say if there are no readings.
    pub fn why_none(&self) -> String {
        match &self.nvml {
            Ok(_) => "NVML has found no GPU".into(),
            Err(why) => why.clone(),
        }
    }
}
