//! The back end for OpenCL, as a layer between the loader and every driver. `OPENCL_LAYERS` names this library.
//!
//! | module | job |
//! |---|---|
//! | `entries` | The layer's replacements for OpenCL's functions |
//! | `queues` | Turns profiling on in every queue |
//! | `commands` | Gives each command an event, and keeps that until the command has ended |
//! | `backend` | Reads the events' times |
//! | `state` | The queues and the pending commands of this process |
//! | `device` | Names a device |
//! | `dispatch` | The functions of the next layer |

mod backend;
mod commands;
mod device;
mod dispatch;
mod entries;
mod queues;
mod state;

use std::ffi::c_void;

use dispatch::{ENTRIES, INVALID_VALUE, LAYER, NEXT};

/// `CL_LAYER_API_VERSION` and `CL_LAYER_NAME`.
const API_VERSION: u32 = 0x4240;
const NAME: u32 = 0x4241;

/// # Safety
/// Only the loader may call this, as it may the others here.
#[cfg_attr(feature = "exports", unsafe(no_mangle))]
#[allow(non_snake_case)]
pub unsafe extern "C" fn clGetLayerInfo(
    name: u32,
    size: usize,
    value: *mut c_void,
    size_out: *mut usize,
) -> i32 {
    let version = 100_u32.to_ne_bytes();
    let answer: &[u8] = match name {
        API_VERSION => &version,
        NAME => b"perftap\0",
        _ => return INVALID_VALUE,
    };
    // SAFETY: the loader passes the pointers of a query.
    unsafe { dispatch::answer_query(answer, size, value, size_out) }
}

/// # Safety
/// `next` must be a table of `entries` functions.
#[cfg_attr(feature = "exports", unsafe(no_mangle))]
#[allow(non_snake_case)]
pub unsafe extern "C" fn clInitLayer(
    entries: u32,
    next: *const usize,
    entries_out: *mut u32,
    layer_out: *mut *const usize,
) -> i32 {
    // A process can have two loaders, as when a wheel brings its own. The layer has one table, so it serves the first.
    if next.is_null() || entries_out.is_null() || layer_out.is_null() || NEXT.get().is_some() {
        return INVALID_VALUE;
    }
    let (mut table, length) = ([0; ENTRIES], ENTRIES.min(entries as usize));
    // SAFETY: the loader's table has that many entries, and the other two pointers are writable.
    unsafe {
        table[..length].copy_from_slice(std::slice::from_raw_parts(next, length));
        let next = NEXT.get_or_init(|| table);
        *layer_out = LAYER.get_or_init(|| entries::replace_in(*next)).as_ptr();
        *entries_out = length as u32;
    }
    0
}

/// A newer loader ignores a layer that lacks this function or the next.
///
/// # Safety
/// As for [`clInitLayer`].
#[cfg_attr(feature = "exports", unsafe(no_mangle))]
#[allow(non_snake_case)]
pub unsafe extern "C" fn clInitLayerWithProperties(
    entries: u32,
    next: *const usize,
    entries_out: *mut u32,
    layer_out: *mut *const usize,
    _properties: *const u64,
) -> i32 {
    // SAFETY: the arguments are the loader's.
    unsafe { clInitLayer(entries, next, entries_out, layer_out) }
}

#[cfg_attr(feature = "exports", unsafe(no_mangle))]
#[allow(non_snake_case)]
pub extern "C" fn clDeinitLayer() -> i32 {
    crate::tracer::end_tracers();
    0
}
