//! Subscribes to CUPTI for one trace at a time.
//!
//! A stop disables, flushes and unsubscribes. It does not call `cuptiFinalize`, which is safe only while no thread of
//! the job submits work, and has crashed jobs that use graphs.

use std::ops::Range;
use std::ptr;
use std::sync::atomic::Ordering::Relaxed;

use perftap_common::clock;
use perftap_common::recording::gpu::PciAddress;
use perftap_common::recording::gpu_trace::Device;

use super::buffers::{self, CUPTI};
use super::callbacks::{self, CAPTURES, DOMAINS};
use super::clock::{Clock, Moment};
use super::library::{Cupti, Driver, Subscriber};
use super::records::{CALL_KINDS, WORK_KINDS};
use crate::loader::written_text;
use crate::tracer::{self, Backend, Collected, DeviceWork, LaunchTimes, Progress, Role, Runtime};

/// `CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED`.
const HAS_SUBSCRIBER: i32 = 39;
/// `CUPTI_ACTIVITY_FLAG_FLUSH_FORCED`.
const FORCED: u32 = 1;

/// No more work than this waits for the clock to be known.
const MAX_UNCONVERTED: usize = 1 << 16;

pub struct Cuda {
    driver: Driver,
    subscription: Option<Subscription>,
    may_have_earlier_work: bool,
    has_started: bool,
    has_had_work: bool,
}

struct Subscription {
    cupti: &'static Cupti,
    handle: Subscriber,
    is_enabled: bool,
    /// The buffers that earlier traces have lent and never got back.
    missing_buffers: usize,
    clock: Clock,
    unconverted: Vec<(DeviceWork, Range<u64>)>,
}

// SAFETY: any thread may use a subscriber's handle.
unsafe impl Send for Subscription {}

impl Cuda {
    pub fn new(driver: Driver) -> Self {
        Self {
            driver,
            subscription: None,
            may_have_earlier_work: true,
            has_started: false,
            has_had_work: false,
        }
    }

    fn subscribe(&mut self) -> Result<(), String> {
        let cupti = match CUPTI.get() {
            Some(cupti) => cupti,
            None => {
                let found = Cupti::find(&self.driver)?;
                tracer::end_tracers_first_at_exit();
                CUPTI.get_or_init(|| found)
            }
        };
        let mut handle = ptr::null_mut();
        // SAFETY: the handle is writable, and the callback lives for ever.
        match unsafe {
            (cupti.functions.cuptiSubscribe)(&raw mut handle, callbacks::on_call, ptr::null_mut())
        } {
            0 => {}
            // Any further call would disturb the other profiler.
            HAS_SUBSCRIBER => {
                return Err(
                    "another profiler has CUPTI, as torch.profiler has from its first use on; run without it"
                        .into(),
                );
            }
            status => {
                return Err(format!("{}; use a CUPTI that suits the driver", cupti.describe_error(status)));
            }
        }
        buffers::take_returned();
        CAPTURES.store(0, Relaxed);
        let subscription = self.subscription.insert(Subscription {
            cupti,
            handle,
            is_enabled: true,
            missing_buffers: buffers::lent_count(),
            clock: Clock::default(),
            unconverted: Vec::new(),
        });
        subscription.enable().map_err(|status| cupti.describe_error(status))
    }
}

impl Subscription {
    fn enable(&mut self) -> Result<(), i32> {
        let cupti = &self.cupti.functions;
        let check = |status| if status == 0 { Ok(()) } else { Err(status) };
        // SAFETY: the callbacks live for ever, and the handle is subscribed.
        unsafe {
            check((cupti.cuptiActivityRegisterCallbacks)(buffers::on_request, buffers::on_return))?;
            // The records come first, so that no launch is reported that cannot have one.
            for kind in WORK_KINDS {
                check((cupti.cuptiActivityEnable)(kind))?;
            }
            self.set_records_of_calls(true);
            for (domain, id, _) in callbacks::timed_functions(self.cupti) {
                // Some ids are of functions that no longer exist.
                (cupti.cuptiEnableCallback)(1, self.handle, DOMAINS[domain], id);
            }
        }
        Ok(())
    }

    /// The records of calls tell which clock CUPTI uses, and it promises correlation ids only while they are on.
    fn set_records_of_calls(&self, is_on: bool) {
        let cupti = &self.cupti.functions;
        // SAFETY: the calls take only numbers.
        unsafe {
            let Some(enable_function) = self.cupti.enable_function else {
                for kind in CALL_KINDS {
                    if is_on {
                        (cupti.cuptiActivityEnable)(kind)
                    } else {
                        (cupti.cuptiActivityDisable)(kind)
                    };
                }
                return;
            };
            for (domain, id, role) in callbacks::timed_functions(self.cupti) {
                if matches!(role, Role::Launch | Role::Copy | Role::BlockingCopy) {
                    enable_function[domain](id, is_on.into());
                }
            }
        }
    }

    fn disable(&mut self) {
        if std::mem::take(&mut self.is_enabled) {
            self.set_records_of_calls(false);
            for kind in WORK_KINDS {
                // SAFETY: the call takes only a number.
                unsafe { (self.cupti.functions.cuptiActivityDisable)(kind) };
            }
        }
    }

    fn read_clocks(&self) -> Moment {
        let (ours_ns, theirs) = clock::pair_with(|| {
            let mut time = 0;
            // SAFETY: the pointer is writable.
            unsafe { (self.cupti.functions.cuptiGetTimestamp)(&raw mut time) };
            time
        });
        Moment { theirs, ours_ns }
    }
}

impl Backend for Cuda {
    fn start(&mut self, _measurement: u32) -> Result<(), String> {
        let outcome = self.subscribe();
        if outcome.is_err() {
            self.stop();
        }
        // CUPTI registers more exit handlers as it is first used, and the driver does as it makes a context.
        if !std::mem::replace(&mut self.has_started, true) {
            tracer::end_tracers_first_at_exit();
        }
        self.may_have_earlier_work = !Runtime::Cuda.is_starting();
        outcome.map_err(|why| format!("CUDA was not traced: {why}"))
    }

    fn collect(&mut self, collected: &mut Collected, launches: LaunchTimes<'_>, is_last: bool) {
        let Some(subscription) = &mut self.subscription else { return };
        // SAFETY: the call takes only a number.
        unsafe { (subscription.cupti.functions.cuptiActivityFlushAll)(if is_last { FORCED } else { 0 }) };
        let returned = buffers::take_returned();
        if !returned.work.is_empty() && !std::mem::replace(&mut self.has_had_work, true) {
            tracer::end_tracers_first_at_exit();
        }
        collected.dropped_by = returned.has_dropped.then_some("CUPTI");
        let timed_calls = returned.calls.into_iter().filter(|(_, theirs)| are_valid(theirs));
        let mut calls: Vec<_> =
            timed_calls.filter_map(|(id, theirs)| Some((theirs, launches(id)?))).collect();
        let usual = subscription.read_clocks();
        subscription.clock.update(usual, &mut calls);

        let may_wait = !is_last && subscription.unconverted.len() < MAX_UNCONVERTED;
        for (mut work, times) in
            std::mem::take(&mut subscription.unconverted).into_iter().chain(returned.work)
        {
            if are_valid(&times) {
                match subscription.clock.convert(&times, !may_wait) {
                    Some(Range { start, end }) => {
                        work.progress = Progress::Done { start_ns: start, end_ns: end }
                    }
                    None if may_wait => {
                        subscription.unconverted.push((work, times));
                        continue;
                    }
                    None => {}
                }
            }
            collected.work.push(work);
        }
    }

    fn drain(&mut self) {
        if let Some(subscription) = &mut self.subscription {
            subscription.disable();
        }
    }

    fn has_pending_work(&self) -> bool {
        self.subscription
            .as_ref()
            .is_some_and(|subscription| buffers::lent_count() > subscription.missing_buffers)
    }

    fn stop(&mut self) {
        if let Some(mut subscription) = self.subscription.take() {
            subscription.disable();
            // SAFETY: the handle is subscribed, and is not used again.
            unsafe { (subscription.cupti.functions.cuptiUnsubscribe)(subscription.handle) };
        }
    }

    fn may_have_earlier_work(&self) -> bool {
        self.may_have_earlier_work
    }

    fn may_lose_records(&self) -> bool {
        true
    }

    fn devices_in_use(&mut self) -> Vec<u64> {
        let (mut count, mut devices) = (0, Vec::new());
        // SAFETY: the pointers are writable. Before the driver is initialized, the count stays 0.
        unsafe {
            (self.driver.cuDeviceGetCount)(&raw mut count);
            for device in 0..count {
                let (mut flags, mut is_active) = (0, 0);
                (self.driver.cuDevicePrimaryCtxGetState)(device, &raw mut flags, &raw mut is_active);
                devices.extend((is_active != 0).then_some(device as u64));
            }
        }
        devices
    }

    fn describe_device(&mut self, key: u64) -> Device {
        let (driver, device, mut uuid) = (&self.driver, key as i32, [0; 16]);
        // SAFETY: each call gets a buffer with its size.
        let (name, address) = unsafe {
            (driver.cuDeviceGetUuid_v2)(&raw mut uuid, device);
            (
                written_text(|buffer, size| (driver.cuDeviceGetName)(buffer, size as i32, device)),
                written_text(|buffer, size| (driver.cuDeviceGetPCIBusId)(buffer, size as i32, device)),
            )
        };
        Device {
            api: Runtime::Cuda.name().into(),
            name: name.unwrap_or_else(|| format!("CUDA device {key}")),
            identity: if uuid == [0; 16] {
                format!("CUDA {key}")
            } else {
                format!("{:032x}", u128::from_be_bytes(uuid))
            },
            address: address.as_deref().and_then(PciAddress::parse),
        }
    }
}

/// An unfinished record has times of 0, and some versions give reversed ones.
fn are_valid(times: &Range<u64>) -> bool {
    times.start != 0 && times.start <= times.end
}
