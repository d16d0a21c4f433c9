//! The layer's replacements for OpenCL's functions, each with its index in `cl_icd_dispatch`.
//!
//! Only the job calls these, through the loader, so each has the safety contract of the function that it replaces.
//! A pointer that the layer only passes on is a `Handle` here.
#![allow(non_snake_case)]

use perftap_common::recording::gpu_trace::CopyKind::{
    self, DeviceToDevice, DeviceToHost, Fill, HostToDevice, Map,
};

use super::commands::{self, Action};
use super::dispatch::{ENTRIES, Handle, Query, call_next};
use super::queues;
use crate::tracer::{Function, Role};

/// `CL_IMAGE_ELEMENT_SIZE`.
const ELEMENT_SIZE: u32 = 0x1111;

/// The width, the height and the depth of a box.
type Region = *const [usize; 3];

/// Returns a function whose role depends on whether this call of it blocks.
macro_rules! function {
    ($name:ident, $role:ident $(, $is_blocking:expr)?) => {{
        static FUNCTIONS: [Function; 2] = [
            Function { name: stringify!($name), role: Role::$role },
            Function { name: stringify!($name), role: Role::BlockingCopy },
        ];
        &FUNCTIONS[0 $(+ usize::from($is_blocking != 0))?]
    }};
}

/// Defines the replacements. A command's function also takes its queue first, and a wait list and an event last. A
/// mapping's takes a status after those, and returns an address.
macro_rules! entries {
    (
        commands { $($index:literal $name:ident($($argument:ident: $type:ty),*) $role:ident $(or blocks if $blocks:ident)? => $action:expr;)* }
        mappings { $($map_index:literal $map:ident($($map_argument:ident: $map_type:ty),*) blocks if $map_blocks:ident => $map_action:expr;)* }
        others { $($other_index:literal $other:ident($($other_argument:ident: $other_type:ty),*) -> $output:ty, $other_role:ident;)* }
    ) => {
        $(unsafe extern "C" fn $name(queue: Handle, $($argument: $type,)* waits: u32, list: Handle, event: *mut Handle) -> i32 {
            // SAFETY: the signature is that function's, and the action runs only if its arguments were valid.
            unsafe {
                commands::enqueue(function!($name, $role $(, $blocks)?), queue, event, || $action, |event| {
                    call_next!($index, (queue => Handle, $($argument => $type,)* waits => u32, list => Handle, event => *mut Handle) -> i32)
                })
            }
        })*

        $(unsafe extern "C" fn $map(
            queue: Handle, $($map_argument: $map_type,)* waits: u32, list: Handle, event: *mut Handle, status_out: *mut i32
        ) -> Handle {
            let mut address = 0;
            // SAFETY: as for a command. The job's place for the status is null or writable.
            unsafe {
                let status = commands::enqueue(function!($map, Copy, $map_blocks), queue, event, || $map_action, |event| {
                    let mut status = 0;
                    address = call_next!($map_index, (
                        queue => Handle, $($map_argument => $map_type,)* waits => u32, list => Handle, event => *mut Handle,
                        &raw mut status => *mut i32
                    ) -> Handle);
                    status
                });
                if let Some(status_out) = status_out.as_mut() {
                    *status_out = status;
                }
            }
            address
        })*

        $(unsafe extern "C" fn $other($($other_argument: $other_type),*) -> $output {
            // SAFETY: the signature is that function's.
            commands::timed(function!($other, $other_role), || unsafe {
                call_next!($other_index, ($($other_argument => $other_type),*) -> $output)
            })
        })*

        /// Returns the next layer's table with this layer's functions in it.
        pub fn replace_in(mut table: [usize; ENTRIES]) -> [usize; ENTRIES] {
            let replacements = [
                (9, queues::create as *const ()),
                (12, queues::get_info as *const ()),
                (47, queues::finish as *const ()),
                (123, queues::create_with_properties as *const ()),
                $(($index, $name as *const ()),)*
                $(($map_index, $map as *const ()),)*
                $(($other_index, $other as *const ()),)*
            ];
            for (index, function) in replacements {
                if table[index] != 0 {
                    table[index] = function.expose_provenance();
                }
            }
            table
        }
    };
}

entries! {
    commands {
        48 clEnqueueReadBuffer(buffer: Handle, blocks: u32, offset: usize, bytes: usize, host: Handle)
            Copy or blocks if blocks => Action::Copy(DeviceToHost, bytes);
        49 clEnqueueWriteBuffer(buffer: Handle, blocks: u32, offset: usize, bytes: usize, host: Handle)
            Copy or blocks if blocks => Action::Copy(HostToDevice, bytes);
        50 clEnqueueCopyBuffer(from: Handle, to: Handle, from_offset: usize, to_offset: usize, bytes: usize)
            Copy => Action::Copy(DeviceToDevice, bytes);
        51 clEnqueueReadImage(image: Handle, blocks: u32, origin: Handle, region: Region, row: usize, slice: usize, host: Handle)
            Copy or blocks if blocks => copy_pixels(DeviceToHost, image, region);
        52 clEnqueueWriteImage(image: Handle, blocks: u32, origin: Handle, region: Region, row: usize, slice: usize, host: Handle)
            Copy or blocks if blocks => copy_pixels(HostToDevice, image, region);
        53 clEnqueueCopyImage(from: Handle, to: Handle, from_origin: Handle, to_origin: Handle, region: Region)
            Copy => copy_pixels(DeviceToDevice, from, region);
        54 clEnqueueCopyImageToBuffer(image: Handle, to: Handle, origin: Handle, region: Region, offset: usize)
            Copy => copy_pixels(DeviceToDevice, image, region);
        55 clEnqueueCopyBufferToImage(from: Handle, image: Handle, offset: usize, origin: Handle, region: Region)
            Copy => copy_pixels(DeviceToDevice, image, region);
        58 clEnqueueUnmapMemObject(memory: Handle, host: Handle) Copy => Action::Copy(Map, 0);
        59 clEnqueueNDRangeKernel(kernel: Handle, dimensions: u32, offset: Handle, global: Handle, local: Handle)
            Launch => Action::Kernel(kernel);
        60 clEnqueueTask(kernel: Handle) Launch => Action::Kernel(kernel);
        61 clEnqueueNativeKernel(code: Handle, arguments: Handle, size: usize, count: u32, memories: Handle, places: Handle)
            Launch => Action::NativeKernel;
        86 clEnqueueReadBufferRect(
            buffer: Handle, blocks: u32, origin: Handle, host_origin: Handle, region: Region,
            row: usize, slice: usize, host_row: usize, host_slice: usize, host: Handle
        ) Copy or blocks if blocks => Action::Copy(DeviceToHost, volume(region));
        87 clEnqueueWriteBufferRect(
            buffer: Handle, blocks: u32, origin: Handle, host_origin: Handle, region: Region,
            row: usize, slice: usize, host_row: usize, host_slice: usize, host: Handle
        ) Copy or blocks if blocks => Action::Copy(HostToDevice, volume(region));
        88 clEnqueueCopyBufferRect(
            from: Handle, to: Handle, from_origin: Handle, to_origin: Handle, region: Region,
            from_row: usize, from_slice: usize, to_row: usize, to_slice: usize
        ) Copy => Action::Copy(DeviceToDevice, volume(region));
        102 clEnqueueFillBuffer(buffer: Handle, pattern: Handle, pattern_bytes: usize, offset: usize, bytes: usize)
            Copy => Action::Copy(Fill, bytes);
        103 clEnqueueFillImage(image: Handle, colour: Handle, origin: Handle, region: Region)
            Copy => copy_pixels(Fill, image, region);
        104 clEnqueueMigrateMemObjects(count: u32, memories: Handle, flags: u64) Copy => Action::Copy(CopyKind::Other, 0);
        129 clEnqueueSVMMemcpy(blocks: u32, to: Handle, from: Handle, bytes: usize)
            Copy or blocks if blocks => Action::Copy(CopyKind::Other, bytes);
        130 clEnqueueSVMMemFill(to: Handle, pattern: Handle, pattern_bytes: usize, bytes: usize)
            Copy => Action::Copy(Fill, bytes);
        131 clEnqueueSVMMap(blocks: u32, flags: u64, address: Handle, bytes: usize)
            Copy or blocks if blocks => Action::Copy(Map, bytes);
        132 clEnqueueSVMUnmap(address: Handle) Copy => Action::Copy(Map, 0);
    }
    mappings {
        56 clEnqueueMapBuffer(buffer: Handle, blocks: u32, flags: u64, offset: usize, bytes: usize)
            blocks if blocks => Action::Copy(Map, bytes);
        57 clEnqueueMapImage(image: Handle, blocks: u32, flags: u64, origin: Handle, region: Region, row: Handle, slice: Handle)
            blocks if blocks => copy_pixels(Map, image, region);
    }
    others {
        14 clCreateBuffer(context: Handle, flags: u64, bytes: usize, host: Handle, status: Handle) -> Handle, Other;
        18 clReleaseMemObject(memory: Handle) -> i32, Other;
        30 clBuildProgram(program: Handle, count: u32, devices: Handle, options: Handle, notify: Handle, data: Handle) -> i32, Other;
        41 clWaitForEvents(count: u32, events: Handle) -> i32, Wait;
        46 clFlush(queue: Handle) -> i32, Other;
    }
}

/// # Safety
/// `region` must point to three sizes.
unsafe fn volume(region: Region) -> usize {
    // SAFETY: the caller vouches for the pointer.
    unsafe { region.as_ref() }.map_or(0, |sizes| sizes.iter().copied().fold(1, usize::saturating_mul))
}

/// # Safety
/// The image must be live, and `region` must point to three sizes.
unsafe fn copy_pixels(kind: CopyKind, image: Handle, region: Region) -> Action {
    // SAFETY: the caller vouches for both.
    unsafe {
        Action::Copy(
            kind,
            volume(region).saturating_mul(Query::Image.value(image, ELEMENT_SIZE).unwrap_or(0)),
        )
    }
}
