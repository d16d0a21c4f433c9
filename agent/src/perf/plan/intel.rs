//! The events of Intel's cores that cannot be opened like any other.

use perf_event_open_sys::bindings as sys;
use perftap_common::event::{Event, EventCode, MAX_EVENTS, Modifiers, pmu, unused_name};

use crate::kernel::Kernel;

/// The fixed counter of pipeline slots, from Ice Lake on. The top-down events are shares of its count.
pub const SLOTS: EventCode = EventCode::of(sys::PERF_TYPE_RAW, 0x0400);

/// The names under which sysfs has the PMU of the large cores.
const CORE_PMUS: [&str; 2] = ["cpu", "cpu_core"];

/// The event and unit mask of `mem-loads` since Sandy Bridge, on Nehalem, and on the small cores.
const LOAD_LATENCY_CODES: [u64; 3] = [0x01cd, 0x100b, 0x05d0];

/// Returns the core PMU that has this file. The codes here mean other events on other makers' CPUs.
fn pmu_with_file(kernel: &dyn Kernel, file: &str) -> Option<&'static str> {
    CORE_PMUS.into_iter().find(|name| kernel.open(&format!("{}/{name}/{file}", pmu::DEVICES)).is_ok())
}

/// Returns the event's PMU if it is one of `topdown-retiring` and its kin, which the kernel opens only in a
/// group that [`SLOTS`] leads.
pub fn top_down_pmu(kernel: &dyn Kernel, code: EventCode) -> Option<&'static str> {
    let has_code = code.kind == sys::PERF_TYPE_RAW && code.config & !0x0700 == 0x8000;
    if has_code { pmu_with_file(kernel, "events/slots") } else { None }
}

/// Whether the event is `mem-loads`, which counts only the loads that precise sampling has tagged.
pub fn is_load_latency(kernel: &dyn Kernel, code: EventCode) -> bool {
    let has_code = (code.kind == sys::PERF_TYPE_RAW || code.kind >= sys::PERF_TYPE_MAX)
        && LOAD_LATENCY_CODES.contains(&(code.config & 0xffff))
        && code.config1 != 0;
    has_code && pmu_with_file(kernel, "format/ldlat").is_some()
}

/// Puts each top-down event into a group with `slots`, as perf does, and appends that event where it is
/// missing. Returns the indexes of the events that must lead their groups.
pub fn group_top_down_events(kernel: &dyn Kernel, events: &mut Vec<Event>) -> Vec<usize> {
    let first_new_group =
        events.iter().filter_map(|event| event.group).max().map_or(0, |last| last.saturating_add(1));
    let mut leaders = Vec::new();
    for index in 0..events.len() {
        let Some(pmu) = top_down_pmu(kernel, events[index].code) else { continue };
        let Event { group, modifiers, .. } = events[index];
        // The hardware takes the levels of a whole group from its leader.
        let is_partner = |other: &Event| match group {
            Some(_) => other.group == group,
            None => {
                other.modifiers.level == modifiers.level
                    && other.group.is_none_or(|group| group >= first_new_group)
            }
        };
        let leader = match events.iter().position(|other| other.code == SLOTS && is_partner(other)) {
            Some(leader) => leader,
            None if events.len() < MAX_EVENTS => {
                let name =
                    unused_name(&format!("{pmu}/slots/{}", Modifiers::of_level(modifiers.level)), events);
                events.push(Event { modifiers, group, ..Event::new(name, SLOTS) });
                events.len() - 1
            }
            None => continue,
        };
        let new_group = first_new_group.saturating_add(leaders.len() as u8);
        events[index].group = Some(*events[leader].group.get_or_insert(new_group));
        if !leaders.contains(&leader) {
            leaders.push(leader);
        }
    }
    leaders
}
