//! Makes rocprofiler-sdk's contexts as the runtime starts, and starts and stops them for each trace.

use std::ffi::c_void;
use std::ptr::{null, null_mut};
use std::sync::atomic::Ordering::Relaxed;

use perftap_common::gpu::counter_sets;
use perftap_common::recording::gpu::PciAddress;
use perftap_common::recording::gpu_trace::Device;
use perftap_common::{clock, settings};

use super::callbacks::{
    self, CAPTURES, CODE_OBJECTS, COPIES, DISPATCHES, HIP_CALLS, KERNEL_SYMBOL, RETURNED,
};
use super::counters;
use super::sdk::{self, Agent, Sdk, check};
use crate::guard::lock;
use crate::loader;
use crate::tracer::{Backend, Collected, LaunchTimes, Progress, Runtime};

/// The SDK hands its buffer over when a quarter is used. It drops records when all is, and never blocks the job.
const BUFFER_BYTES: usize = 4 << 20;
const DISCARD_WHEN_FULL: u32 = 1;

/// `ROCPROFILER_AGENT_INFO_VERSION_0` and `ROCPROFILER_AGENT_TYPE_GPU`.
const AGENT_VERSION: u32 = 1;
const GPU: u32 = 2;

pub struct Rocm {
    contexts: Result<Contexts, String>,
    /// The devices that earlier traces have seen work on.
    used_devices: Vec<u64>,
    may_have_earlier_work: bool,
}

struct Contexts {
    sdk: &'static Sdk,
    tracing: u64,
    buffer: u64,
    /// This exists only if the session has counters of a GPU.
    counting: Option<u64>,
    counter_sets: Vec<Vec<String>>,
}

impl Rocm {
    pub fn configure() -> Self {
        Self::new(Contexts::create())
    }

    pub fn failed(why: String) -> Self {
        Self::new(Err(why))
    }

    fn new(contexts: Result<Contexts, String>) -> Self {
        Self { contexts, used_devices: Vec::new(), may_have_earlier_work: true }
    }
}

impl Contexts {
    fn create() -> Result<Self, String> {
        let sdk = sdk::loaded()?;
        let counter_sets = counter_sets::parse(&std::env::var(settings::GPU_COUNTERS).unwrap_or_default());
        let calls = callbacks::timed_operations(sdk);
        let (mut buffer, mut counting) = (0, None);
        // SAFETY: each list has the length that is given with it, the ids are writable, and the callbacks live for ever.
        unsafe {
            let create = || {
                let mut context = 0;
                check((sdk.rocprofiler_create_context)(&raw mut context)).map(|()| context)
            };
            let call_back = sdk.rocprofiler_configure_callback_tracing_service;
            // A kernel's name is given only as it is loaded, so this context is never stopped.
            let (naming, tracing) = (create()?, create()?);
            check(call_back(
                naming,
                CODE_OBJECTS,
                &KERNEL_SYMBOL,
                1,
                callbacks::on_kernel_symbol,
                null_mut(),
            ))?;
            check((sdk.rocprofiler_start_context)(naming))?;

            check(call_back(
                tracing,
                HIP_CALLS,
                calls.as_ptr(),
                calls.len(),
                callbacks::on_call,
                null_mut(),
            ))?;
            check((sdk.rocprofiler_create_buffer)(
                tracing,
                BUFFER_BYTES,
                BUFFER_BYTES / 4,
                DISCARD_WHEN_FULL,
                callbacks::on_records,
                null_mut(),
                &raw mut buffer,
            ))?;
            for kind in [DISPATCHES, COPIES] {
                check((sdk.rocprofiler_configure_buffer_tracing_service)(tracing, kind, null(), 0, buffer))?;
            }
            if !counter_sets.is_empty() {
                let context = create()?;
                check((sdk.rocprofiler_configure_callback_dispatch_counting_service)(
                    context,
                    counters::on_dispatch,
                    null_mut(),
                    counters::on_counted,
                    null_mut(),
                ))?;
                counting = Some(context);
            }
            Ok(Self { sdk, tracing, buffer, counting, counter_sets })
        }
    }

    /// Returns what must be added to the SDK's times.
    fn read_offset_ns(&self) -> i64 {
        let (ours_ns, theirs) = clock::pair_with(|| {
            let mut time = 0;
            // SAFETY: the pointer is writable.
            unsafe { (self.sdk.rocprofiler_get_timestamp)(&raw mut time) };
            time
        });
        ours_ns.wrapping_sub(theirs).cast_signed()
    }
}

impl Backend for Rocm {
    fn start(&mut self, measurement: u32) -> Result<(), String> {
        let failure = |why: &String| format!("ROCm was not traced: {why}");
        let contexts = self.contexts.as_ref().map_err(failure)?;
        *lock(&RETURNED) = Default::default();
        CAPTURES.store(0, Relaxed);
        // SAFETY: the call takes only an id.
        let start = |context| check(unsafe { (contexts.sdk.rocprofiler_start_context)(context) });
        start(contexts.tracing).map_err(|why| failure(&why))?;
        if let Some(counting) = contexts.counting {
            counters::choose(&contexts.counter_sets[measurement as usize % contexts.counter_sets.len()]);
            let caveat = match start(counting) {
                Ok(()) => "collecting the GPU's counters serialises its kernels, so they neither overlap nor follow each other as closely as usual".into(),
                Err(why) => format!("the GPU's counters were not collected, since {why}; another profiler may have them"),
            };
            lock(&RETURNED).caveats.push(caveat);
        }
        self.may_have_earlier_work = !Runtime::Rocm.is_starting();
        Ok(())
    }

    fn collect(&mut self, collected: &mut Collected, _launches: LaunchTimes<'_>, _is_last: bool) {
        let Ok(contexts) = &self.contexts else { return };
        // SAFETY: the call takes only an id.
        unsafe { (contexts.sdk.rocprofiler_flush_buffer)(contexts.buffer) };
        let mut returned = std::mem::take(&mut *lock(&RETURNED));
        let offset_ns = contexts.read_offset_ns();
        let convert = |time: &mut u64| *time = time.saturating_add_signed(offset_ns);
        for work in &mut returned.work {
            if let Progress::Done { start_ns, end_ns } = &mut work.progress {
                convert(start_ns);
                convert(end_ns);
            }
            if !self.used_devices.contains(&work.device) {
                self.used_devices.push(work.device);
            }
        }
        for reading in &mut returned.counters {
            convert(&mut reading.end_ns);
        }
        *collected = Collected {
            work: returned.work,
            counters: returned.counters,
            caveats: returned.caveats,
            dropped_by: returned.has_dropped.then_some("rocprofiler-sdk"),
        };
    }

    fn has_pending_work(&self) -> bool {
        false
    }

    fn stop(&mut self) {
        let Ok(contexts) = &self.contexts else { return };
        for context in [contexts.tracing].into_iter().chain(contexts.counting) {
            // SAFETY: the call takes only an id.
            unsafe { (contexts.sdk.rocprofiler_stop_context)(context) };
        }
    }

    fn may_have_earlier_work(&self) -> bool {
        self.may_have_earlier_work
    }

    fn may_lose_records(&self) -> bool {
        true
    }

    fn devices_in_use(&mut self) -> Vec<u64> {
        self.used_devices.clone()
    }

    fn describe_device(&mut self, key: u64) -> Device {
        /// # Safety
        /// Only the SDK may call this, with a pointer to an id and a device.
        unsafe extern "C" fn visit(
            _: u32,
            agents: *const *const Agent,
            count: usize,
            search: *mut c_void,
        ) -> i32 {
            // SAFETY: the SDK passes this many agents with C strings, and the pointer that it was given below.
            unsafe {
                let (key, device) = &mut *search.cast::<(u64, Device)>();
                let mut agents = sdk::slice(agents, count).iter().filter_map(|agent| agent.as_ref());
                if let Some(agent) = agents.find(|agent| agent.id == *key && agent.kind == GPU) {
                    let has_product = !agent.product_name.is_null() && *agent.product_name != 0;
                    device.name = loader::text(if has_product { agent.product_name } else { agent.name });
                    // The partitions of one GPU have the same address, but the kernel gives each another id.
                    device.identity = format!("amdgpu {}", agent.gpu_id);
                    device.address = Some(PciAddress(agent.domain << 16 | agent.location & 0xffff));
                }
            }
            0
        }
        let name = format!("ROCm agent {key}");
        let mut search =
            (key, Device { api: Runtime::Rocm.name().into(), identity: name.clone(), name, address: None });
        if let Ok(Contexts { sdk, .. }) = &self.contexts {
            // SAFETY: `search` outlives the call, and has the type that `visit` expects.
            unsafe {
                (sdk.rocprofiler_query_available_agents)(
                    AGENT_VERSION,
                    visit,
                    size_of::<Agent>(),
                    (&raw mut search).cast(),
                )
            };
        }
        search.1
    }
}
