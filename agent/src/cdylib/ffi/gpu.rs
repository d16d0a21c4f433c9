//! The entry point for `libperftap-gpu.so`. It is no part of the C API.

use perftap_common::gpu::hooks::{AgentHooks, VERSION};

use crate::sources::gpu::hooks::HOOKS;

#[unsafe(no_mangle)]
#[allow(non_snake_case)]
pub extern "C" fn PerftapGpuHooks(version: u32) -> Option<&'static AgentHooks> {
    (version == VERSION).then_some(&HOOKS)
}
