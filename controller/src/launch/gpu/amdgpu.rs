//! Reads AMD's GPUs from the files that the amdgpu driver has in sysfs.

use std::fs;
use std::path::{Path, PathBuf};

use perftap_common::recording::gpu::{MonitoredGpu, PciAddress};

use super::reading::GpuReading;

/// This has a link for each of the driver's devices, which is named after its address.
const DEVICES: &str = "/sys/bus/pci/drivers/amdgpu";

fn devices() -> Vec<(PciAddress, PathBuf)> {
    let entries = fs::read_dir(DEVICES).into_iter().flatten().flatten();
    let mut devices: Vec<_> = entries
        .filter_map(|entry| Some((PciAddress::parse(entry.file_name().to_str()?)?, entry.path())))
        .collect();
    devices.sort();
    devices
}

pub fn has_device() -> bool {
    !devices().is_empty()
}

pub fn read_all() -> Vec<GpuReading> {
    devices().into_iter().map(|(address, directory)| read(address, &directory)).collect()
}

fn read(address: PciAddress, directory: &Path) -> GpuReading {
    let text = |path: PathBuf| {
        Some(fs::read_to_string(path).ok()?.trim().to_owned()).filter(|text| !text.is_empty())
    };
    let number = |path: PathBuf| text(path)?.parse::<u64>().ok();
    // A read of a sensor would wake a GPU that is powered down.
    let is_suspended =
        text(directory.join("power/runtime_status")).is_some_and(|status| status == "suspended");
    let hwmon = fs::read_dir(directory.join("hwmon"))
        .into_iter()
        .flatten()
        .flatten()
        .next()
        .map(|entry| entry.path());
    let microwatts =
        || ["power1_average", "power1_input"].into_iter().find_map(|name| number(hwmon.as_ref()?.join(name)));
    GpuReading {
        gpu: MonitoredGpu {
            address,
            name: text(directory.join("product_name")).unwrap_or_else(|| "AMD GPU".into()),
        },
        busy_percent: if is_suspended { Some(0) } else { number(directory.join("gpu_busy_percent")) },
        memory_bytes: number(directory.join("mem_info_vram_used")),
        millijoules: None,
        milliwatts: if is_suspended { Some(0) } else { microwatts().map(|power| power / 1000) },
        // The driver has this only in a binary table whose layout changes with each model.
        throttled_ns: None,
    }
}
