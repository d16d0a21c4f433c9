//! Tests of plans on a simulated PMU, which refuses what the kernel's driver for Intel's Ice Lake refuses.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};

use nix::errno::Errno;
use parking_lot::Mutex;
use perf_event_open_sys::bindings as sys;
use perftap_common::event::{parse_event, parse_list};
use perftap_common::process::Tid;

use super::*;
use crate::kernel::{Attr, Pmu};

/// `topdown-retiring`, `topdown-be-bound` and `mem-loads`, as sysfs defines them.
const RETIRING: &str = "4/config=0x8000,name=retiring/";
const BACKEND: &str = "4/config=0x8300,name=backend/";
const MEM_LOADS: &str = "4/config=0x1cd,config1=3,name=mem-loads/";

#[derive(Default)]
struct IceLake {
    /// The files of sysfs are missing, as on another maker's CPU.
    lacks_files: bool,
    configs: Mutex<HashMap<RawFd, u64>>,
}

impl Kernel for IceLake {
    fn open_in_group(
        &self,
        attr: &Attr,
        _: Tid,
        _: Option<u32>,
        leader: Option<BorrowedFd<'_>>,
    ) -> nix::Result<OwnedFd> {
        let mut configs = self.configs.lock();
        let is_top_down = !self.lacks_files && (0x8000..=0x8700).contains(&attr.config);
        let is_led_by_slots = leader.is_some_and(|leader| configs[&leader.as_raw_fd()] == 0x400);
        if attr.precise_ip() > 2 {
            return Err(Errno::EOPNOTSUPP);
        }
        if (attr.precise_ip() > 0 && !attr::is_sampler(attr))
            || (is_top_down && (attr::is_sampler(attr) || !is_led_by_slots))
            || (leader.is_some() && attr.pinned() != 0)
        {
            return Err(Errno::EINVAL);
        }
        let event = OwnedFd::from(File::open("/dev/null").unwrap());
        configs.insert(event.as_raw_fd(), attr.config);
        Ok(event)
    }

    fn open(&self, path: &str) -> io::Result<File> {
        let exists =
            !self.lacks_files && (path.ends_with("cpu/events/slots") || path.ends_with("cpu/format/ldlat"));
        if exists { File::open("/dev/null") } else { Err(io::ErrorKind::NotFound.into()) }
    }

    fn pmus(&self) -> Vec<Pmu> {
        vec![Pmu { kind: sys::PERF_TYPE_RAW, is_core: true, cpus: None }]
    }
}

fn counting(kernel: &IceLake, list: &str) -> Plan {
    Plan::new(kernel, &Spec { counters: parse_list(list).unwrap(), rate: None, ..Spec::default() }, None)
}

/// Returns each counter as `NAME@GROUP`, in the order of opening.
fn layout(kernel: &IceLake, list: &str) -> String {
    let plan = counting(kernel, list);
    let mut described = Vec::new();
    for index in opening_order(&plan.counters) {
        let PlannedCounter { counter, group, .. } = &plan.counters[index];
        assert_eq!(counter.source, Ok(Source::Perf), "{}", counter.name);
        described.push(group.map_or(counter.name.clone(), |group| format!("{}@{group}", counter.name)));
    }
    described.join(" ")
}

/// Returns the precision at which `event` is sampled, or why it is not.
fn precision(event: &str) -> Result<u64, String> {
    let spec = Spec { counters: Vec::new(), sample_event: parse_event(event).unwrap(), ..Spec::default() };
    let plan = Plan::new(&IceLake::default(), &spec, None);
    plan.sampling.unwrap().source.map_err(|missing| missing.why)?;
    Ok(plan.sampler.unwrap().attr().precise_ip())
}

#[test]
fn top_down_events_get_a_group_that_slots_leads() {
    for (list, expected) in [
        (format!("{{r400,{RETIRING},{BACKEND}}}:D"), "r400@0 retiring@0 backend@0"),
        (format!("{{cycles,{RETIRING},r400}}"), "r400@0 cycles@0 retiring@0"),
        (format!("{{cycles}},{RETIRING},r400,{BACKEND}"), "r400@1 cycles@0 retiring@1 backend@1"),
        (format!("{RETIRING},{BACKEND}u"), "cpu/slots/@0 cpu/slots/u@1 retiring@0 backend@1"),
        (format!("{{{RETIRING}}},{{{BACKEND}}}"), "cpu/slots/@0 cpu/slots/#2@1 retiring@0 backend@1"),
    ] {
        assert_eq!(layout(&IceLake::default(), &list), expected);
    }
    assert!(precision(RETIRING).unwrap_err().contains("count it, but not sample it"));
}

#[test]
fn the_same_codes_are_ordinary_events_on_another_makers_cpu() {
    let other = IceLake { lacks_files: true, ..IceLake::default() };
    assert_eq!(layout(&other, &format!("{RETIRING},{MEM_LOADS}")), "retiring mem-loads");
}

#[test]
fn a_sampler_is_as_precise_as_was_asked_or_is_refused() {
    assert_eq!(["cycles", "cycles:p", "cycles:pp", "cycles:P"].map(precision), [0, 1, 2, 2].map(Ok));
    assert!(precision("cycles:ppp").unwrap_err().contains("give fewer p, or :P"));
    assert_eq!(layout(&IceLake::default(), "cycles:ppp"), "cycles:ppp");
}

#[test]
fn mem_loads_is_sampled_precisely_and_never_counted_as_0() {
    assert_eq!(precision(MEM_LOADS), Ok(2));
    let plan = counting(&IceLake::default(), MEM_LOADS);
    assert!(plan.counters[0].counter.source.as_ref().unwrap_err().why.contains("--sample-event"));
}
