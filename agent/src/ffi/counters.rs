//! Counters, for C.

use std::ffi::{CString, c_char, c_int};

use super::{Out, Text, c_string, required, status};
use crate::instruction_counter::{self, Handle};
use crate::{Counters, Error};

struct Set {
    counters: Counters,
    /// What the last counts point to.
    reasons: Vec<Option<CString>>,
}

#[repr(C)]
struct Count {
    why: *const c_char,
    value: u64,
    share_of_time: f64,
    is_user_only: c_int,
}

#[unsafe(no_mangle)]
extern "C" fn perftap_counters_open(
    names: *const Text,
    length: usize,
    scope: c_int,
    set: Out<'_, Box<Set>>,
) -> c_int {
    status(|| {
        let set = required(set)?;
        // SAFETY: the caller has `length` names there.
        let names = (0..length).take_while(|_| !names.is_null()).map(|at| unsafe { *names.add(at) });
        let names: Vec<String> = names.map(|name| name.string().unwrap_or_default()).collect();
        let counters = match scope {
            0 => Counters::for_thread(&names),
            1 => Counters::for_process(&names),
            _ => Err(Error::Setting(
                "the scope is neither PERFTAP_THIS_THREAD nor PERFTAP_WHOLE_PROCESS".into(),
            )),
        };
        set.write(Box::new(Set { counters: counters?, reasons: Vec::new() }));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn perftap_counters_enable(set: Option<&mut Set>) -> c_int {
    status(|| required(set)?.counters.enable())
}

#[unsafe(no_mangle)]
extern "C" fn perftap_counters_disable(set: Option<&mut Set>, places: *mut Count, length: usize) -> c_int {
    status(|| {
        let set = required(set)?;
        let counts = set.counters.disable()?;
        set.reasons = counts
            .iter()
            .map(|count| count.value.as_ref().err().map(|why| c_string(&why.to_string())))
            .collect();
        for (at, (count, why)) in counts.iter().zip(&set.reasons).enumerate().take(length) {
            let count = Count {
                why: why.as_ref().map_or(std::ptr::null(), |why| why.as_ptr()),
                value: count.value.clone().unwrap_or(0),
                share_of_time: count.share_of_time,
                is_user_only: count.is_user_only.into(),
            };
            // SAFETY: the caller has room for `length` counts there.
            unsafe { required(std::ptr::NonNull::new(places))?.add(at).write(count) };
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn perftap_counters_close(set: Option<Box<Set>>) {
    drop(set);
}

#[unsafe(no_mangle)]
extern "C" fn perftap_instructions_start(handle: Out<'_, Box<Handle>>) -> c_int {
    status(|| {
        let (handle, room) = (required(handle)?, Box::new_uninit());
        handle.write(Box::write(room, instruction_counter::start()?));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn perftap_instructions_end(handle: Option<Box<Handle>>, count: Out<'_, u64>) -> c_int {
    status(|| {
        instruction_counter::end(*required(handle)?)
            .and_then(|counted| required(count).map(|count| _ = count.write(counted)))
    })
}
