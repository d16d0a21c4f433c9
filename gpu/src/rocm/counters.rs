//! Collects the GPU's own counters for each call of a kernel. The SDK then runs the kernels one at a time.

use std::ffi::c_void;
use std::ptr;
use std::sync::{Arc, LazyLock, Mutex};

use foldhash::HashMap;

use super::callbacks::{self, MAX_WAITING, RETURNED};
use super::sdk::{self, CountedDispatch, CounterInfo, CounterRecord, Sdk};
use crate::guard::{guarded, lock};
use crate::loader;
use crate::tracer::CounterReading;

/// `ROCPROFILER_COUNTER_INFO_VERSION_0`.
const INFO_VERSION: u32 = 1;

static STATE: LazyLock<Mutex<State>> = LazyLock::new(Mutex::default);

#[derive(Default)]
struct State {
    /// The counters of the present trace.
    wanted: Vec<String>,
    /// The SDK's configuration for each device and set, or the reason why there is none.
    configurations: HashMap<(u64, Vec<String>), Configuration>,
    /// The devices whose problems this trace has reported.
    reported: Vec<u64>,
    names: HashMap<u64, Arc<str>>,
}

#[derive(Default)]
struct Configuration {
    id: Option<u64>,
    caveats: Vec<String>,
}

/// Chooses the counters of the trace that is about to start.
pub fn choose(counters: &[String]) {
    let mut state = lock(&STATE);
    (state.wanted, state.reported) = (counters.into(), Vec::new());
}

/// # Safety
/// Only the SDK may call this, as it may the next.
pub unsafe extern "C" fn on_dispatch(
    data: CountedDispatch,
    configuration_out: *mut u64,
    _: *mut u64,
    _: *mut c_void,
) {
    guarded(|| {
        let (sdk, agent) = (sdk::loaded().ok()?, data.dispatch.agent);
        let State { wanted, configurations, reported, names } = &mut *lock(&STATE);
        let configuration = configurations
            .entry((agent, wanted.clone()))
            .or_insert_with(|| configure(sdk, agent, wanted, names));
        if !reported.contains(&agent) {
            reported.push(agent);
            lock(&RETURNED).caveats.extend_from_slice(&configuration.caveats);
        }
        // SAFETY: the SDK passes a place for the configuration. If that is left alone, the kernel is not counted.
        unsafe { *configuration_out = configuration.id? };
        Some(())
    });
}

/// A counter has a record for each block of the GPU that counts it, and those are summed.
///
/// # Safety
/// See [`on_dispatch`].
pub unsafe extern "C" fn on_counted(
    data: CountedDispatch,
    records: *const CounterRecord,
    count: usize,
    _: u64,
    _: *mut c_void,
) {
    guarded(|| {
        let (sdk, kernel) = (sdk::loaded().ok()?, callbacks::kernel_name(data.dispatch.kernel));
        let mut sums: HashMap<u64, f64> = HashMap::default();
        // SAFETY: the SDK passes this many records, and the id is writable.
        unsafe {
            for record in sdk::slice(records, count) {
                let mut counter = 0;
                sdk::check((sdk.rocprofiler_query_record_counter_id)(record.instance, &raw mut counter))
                    .ok()?;
                *sums.entry(counter).or_default() += record.value;
            }
        }
        let (state, mut returned) = (lock(&STATE), lock(&RETURNED));
        for (counter, value) in sums {
            if let Some(counter) = state.names.get(&counter).filter(|_| returned.counters.len() < MAX_WAITING)
            {
                let (kernel, counter) = (Arc::clone(&kernel), Arc::clone(counter));
                returned.counters.push(CounterReading { kernel, counter, end_ns: data.end, value });
            }
        }
        Some(())
    });
}

fn configure(sdk: &Sdk, agent: u64, wanted: &[String], names: &mut HashMap<u64, Arc<str>>) -> Configuration {
    let supported = supported_counters(sdk, agent);
    let mut ids = Vec::new();
    let mut configuration = Configuration::default();
    for name in wanted {
        match supported.iter().find(|(_, known)| known.eq_ignore_ascii_case(name)) {
            Some((id, _)) if ids.contains(id) => {}
            Some((id, known)) => {
                names.insert(*id, known.as_str().into());
                ids.push(*id);
            }
            None => configuration
                .caveats
                .push(format!("the GPU has no counter {name}; `rocprofv3 -L` lists its counters")),
        }
    }
    if ids.is_empty() {
        return configuration;
    }
    let mut id = 0;
    // SAFETY: the list has that length, and the id is writable.
    match sdk::check(unsafe { (sdk.rocprofiler_create_counter_config)(agent, ids.as_ptr(), ids.len(), &raw mut id) }) {
        Ok(()) => configuration.id = Some(id),
        Err(why) => configuration.caveats.push(format!(
            "{} were not counted, since {why}; the GPU may have too few counters, so split them over several `pmc:` lines",
            wanted.join(" ")
        )),
    }
    configuration
}

fn supported_counters(sdk: &Sdk, agent: u64) -> Vec<(u64, String)> {
    /// # Safety
    /// Only the SDK may call this, with a pointer to a vector of ids.
    unsafe extern "C" fn visit(_: u64, counters: *const u64, count: usize, ids: *mut c_void) -> i32 {
        // SAFETY: the SDK passes this many ids, and the pointer that it was given below.
        unsafe { (*ids.cast::<Vec<u64>>()).extend_from_slice(sdk::slice(counters, count)) };
        0
    }
    let (mut ids, mut counters) = (Vec::<u64>::new(), Vec::new());
    // SAFETY: the vector outlives the call, the description is writable, and on success its name is a C string.
    unsafe {
        (sdk.rocprofiler_iterate_agent_supported_counters)(agent, visit, (&raw mut ids).cast());
        for id in ids {
            let mut info = CounterInfo { id: 0, name: ptr::null(), rest: [0; 4] };
            if (sdk.rocprofiler_query_counter_info)(id, INFO_VERSION, &raw mut info) == 0 {
                counters.push((id, loader::text(info.name)));
            }
        }
    }
    counters
}
