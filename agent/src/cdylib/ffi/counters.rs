//! Counters, for C.

use std::ffi::{CStr, CString, c_char, c_int};
use std::sync::OnceLock;

use super::{Out, Text, c_string, required, status};
use crate::api::counters::Counters;
use crate::api::error::Error;
use crate::api::instruction_counter::{self, Handle};

/// The reasons that counts have pointed to. They are few, and callers print them after closing the set.
struct Reasons(OnceLock<(CString, Box<Reasons>)>);

fn for_ever(why: &str) -> &'static CStr {
    static REASONS: Reasons = Reasons(OnceLock::new());
    let (why, mut list) = (c_string(why), &REASONS);
    loop {
        match list.0.get_or_init(|| (why.clone(), Box::new(Reasons(OnceLock::new())))) {
            (known, _) if *known == why => return known,
            (_, rest) => list = rest,
        }
    }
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
    set: Out<'_, Box<Counters>>,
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
        set.write(Box::new(counters?));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn perftap_counters_enable(set: Option<&mut Counters>) -> c_int {
    status(|| required(set)?.enable())
}

#[unsafe(no_mangle)]
extern "C" fn perftap_counters_disable(
    set: Option<&mut Counters>,
    places: *mut Count,
    length: usize,
) -> c_int {
    status(|| {
        for (at, count) in required(set)?.disable()?.iter().enumerate().take(length) {
            let count = Count {
                why: count
                    .value
                    .as_ref()
                    .err()
                    .map_or(std::ptr::null(), |why| for_ever(&why.to_string()).as_ptr()),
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
extern "C" fn perftap_counters_close(set: Option<Box<Counters>>) {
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
