//! Reads NVIDIA's GPUs through NVML, which comes with the driver. No job's process may do this for perftap.

use std::ffi::c_char;
use std::path::Path;

use perftap_common::recording::gpu::{MonitoredGpu, PciAddress};
use perftap_gpu::functions;
use perftap_gpu::loader::{Library, written_text};

use super::reading::GpuReading;

const LIBRARY: &str = "libnvidia-ml.so.1";

/// `NVML_PERF_POLICY_POWER` and `NVML_PERF_POLICY_THERMAL`.
const LIMITS: [u32; 2] = [0, 1];

type Handle = usize;

/// `nvmlPciInfo_t`.
#[repr(C)]
#[derive(Default)]
struct PciInfo {
    legacy_id: [u8; 16],
    domain: u32,
    bus: u32,
    slot: u32,
    product_ids: [u32; 2],
    id: [u8; 32],
}

/// `nvmlMemory_v2_t`. The first version counts what the driver has reserved as used, which `nvidia-smi` does not.
#[repr(C)]
struct Memory {
    version: u32,
    total_reserved_and_free: [u64; 3],
    used: u64,
}

impl Default for Memory {
    fn default() -> Self {
        Self { version: 2 << 24 | size_of::<Self>() as u32, total_reserved_and_free: [0; 3], used: 0 }
    }
}

functions! {
    struct Functions {
        nvmlInit_v2();
        nvmlShutdown();
        nvmlDeviceGetCount_v2(*mut u32);
        nvmlDeviceGetHandleByIndex_v2(u32, *mut Handle);
        nvmlDeviceGetName(Handle, *mut c_char, u32);
        nvmlDeviceGetPciInfo_v3(Handle, *mut PciInfo);
        nvmlDeviceGetUtilizationRates(Handle, *mut [u32; 2]);
        nvmlDeviceGetMemoryInfo_v2(Handle, *mut Memory);
        nvmlDeviceGetTotalEnergyConsumption(Handle, *mut u64);
        nvmlDeviceGetPowerUsage(Handle, *mut u32);
        nvmlDeviceGetViolationStatus(Handle, u32, *mut [u64; 2]);
    }
}

/// Dropping this lets go of the devices, which cannot be reset while it holds them.
pub struct Nvml {
    functions: Functions,
    devices: Vec<(Handle, MonitoredGpu)>,
}

/// Returns the value that a function writes, if it succeeds.
fn output<T: Default>(call: impl FnOnce(*mut T) -> i32) -> Option<T> {
    let mut value = T::default();
    (call(&raw mut value) == 0).then_some(value)
}

fn load() -> Result<Library, String> {
    // SAFETY: the library is NVIDIA's, and touches no device before it is initialized.
    unsafe { Library::load(Path::new(LIBRARY)) }.map_err(|_| "there is neither NVML nor an AMD GPU".into())
}

pub fn is_installed() -> bool {
    load().is_ok()
}

impl Nvml {
    pub fn open() -> Result<Self, String> {
        // SAFETY: the signatures are those of `nvml.h`, and each pointer is to a value of the right size.
        unsafe {
            let functions =
                Functions::of(load()?).map_err(|why| format!("{LIBRARY} cannot be used, since {why}"))?;
            if let status @ 1.. = (functions.nvmlInit_v2)() {
                return Err(format!("NVML has failed with error {status}; see whether `nvidia-smi` works"));
            }
            let describe = |index| {
                // A device that the job's cgroup may not open has no handle.
                let handle = output(|handle| (functions.nvmlDeviceGetHandleByIndex_v2)(index, handle))?;
                let pci: PciInfo = output(|pci| (functions.nvmlDeviceGetPciInfo_v3)(handle, pci))?;
                let name =
                    written_text(|buffer, size| (functions.nvmlDeviceGetName)(handle, buffer, size as u32))?;
                Some((
                    handle,
                    MonitoredGpu { address: PciAddress::new(pci.domain, pci.bus, pci.slot, 0), name },
                ))
            };
            let count = output(|count| (functions.nvmlDeviceGetCount_v2)(count)).unwrap_or(0);
            let devices = (0..count).filter_map(describe).collect();
            Ok(Self { functions, devices })
        }
    }

    pub fn read_all(&self) -> Vec<GpuReading> {
        self.devices.iter().map(|(handle, gpu)| self.read(*handle, gpu)).collect()
    }

    fn read(&self, device: Handle, gpu: &MonitoredGpu) -> GpuReading {
        let nvml = &self.functions;
        // SAFETY: the handle is NVML's, and each pointer is to a value of the right size.
        unsafe {
            let throttled_ns = LIMITS.map(|limit| {
                output(|times| (nvml.nvmlDeviceGetViolationStatus)(device, limit, times)).map(|[_, ns]| ns)
            });
            GpuReading {
                gpu: gpu.clone(),
                busy_percent: output(|rates| (nvml.nvmlDeviceGetUtilizationRates)(device, rates))
                    .map(|[gpu, _]| gpu.into()),
                memory_bytes: output(|memory| (nvml.nvmlDeviceGetMemoryInfo_v2)(device, memory))
                    .map(|memory| memory.used),
                millijoules: output(|energy| (nvml.nvmlDeviceGetTotalEnergyConsumption)(device, energy)),
                milliwatts: output(|power| (nvml.nvmlDeviceGetPowerUsage)(device, power)).map(u64::from),
                throttled_ns: throttled_ns[0].zip(throttled_ns[1]).map(Into::into),
            }
        }
    }
}

impl Drop for Nvml {
    fn drop(&mut self) {
        // SAFETY: the library is initialized, and no handle is used afterwards.
        unsafe { (self.functions.nvmlShutdown)() };
    }
}
