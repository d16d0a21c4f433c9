//! Describes an OpenCL device so that every process of a host gives it the same identity.

use std::ptr;

use perftap_common::recording::gpu::PciAddress;
use perftap_common::recording::gpu_trace::Device;

use super::dispatch::{Handle, Query, call_next};
use crate::tracer::Runtime;

const PLATFORM_NAME: u32 = 0x0902;
const DEVICE_NAME: u32 = 0x102b;
const DEVICE_PLATFORM: u32 = 0x1031;
const DEVICE_PCI_BUS_INFO: u32 = 0x410f;
const ALL_DEVICES: u64 = 0xffff_ffff;

/// # Safety
/// The device must be live.
pub unsafe fn describe(device: Handle) -> Device {
    let mut siblings = [0; 64];
    // SAFETY: the caller vouches for the device, whose platform lives for ever. The call is `clGetDeviceIDs`.
    let (name, address, platform_name) = unsafe {
        let platform = Query::Device.value::<Handle>(device, DEVICE_PLATFORM);
        if let Some(platform) = platform {
            call_next!(2, (platform => Handle, ALL_DEVICES => u64, siblings.len() as u32 => u32, siblings.as_mut_ptr() => *mut Handle, ptr::null_mut() => *mut u32) -> i32);
        }
        (
            Query::Device.text(device, DEVICE_NAME).unwrap_or_else(|| "an OpenCL device".into()),
            Query::Device.value::<[u32; 4]>(device, DEVICE_PCI_BUS_INFO),
            platform.and_then(|platform| Query::Platform.text(platform, PLATFORM_NAME)).unwrap_or_default(),
        )
    };
    let address = address.map(|[domain, bus, slot, function]| PciAddress::new(domain, bus, slot, function));
    // A launcher can give each rank another device as its first, so the address is better than the position.
    let place = match address {
        Some(address) => address.to_string(),
        None => siblings.iter().position(|sibling| *sibling == device).unwrap_or(0).to_string(),
    };
    Device {
        api: Runtime::OpenCl.name().into(),
        identity: format!("{platform_name}, {name}, {place}"),
        name,
        address,
    }
}
