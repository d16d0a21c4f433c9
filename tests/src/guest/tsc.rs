//! The rate of this machine's time stamp counter, which Linux does not tell.

use std::time::{Duration, Instant};

struct Reading {
    time: Instant,
    ticks: u64,
}

pub fn khz() -> u128 {
    let first = read_with_time();
    std::thread::sleep(Duration::from_millis(50));
    let last = read_with_time();
    u128::from(last.ticks - first.ticks) * 1_000_000 / (last.time - first.time).as_nanos()
}

/// Reads the counter and the clock at one moment. It tries again if it was preempted between them.
fn read_with_time() -> Reading {
    loop {
        let reading = Reading { time: Instant::now(), ticks: read() };
        if reading.time.elapsed() < Duration::from_micros(20) {
            return reading;
        }
    }
}

#[cfg(target_arch = "x86_64")]
fn read() -> u64 {
    // SAFETY: every x86-64 CPU has this instruction, and it touches no memory.
    unsafe { std::arch::x86_64::_rdtsc() }
}

#[cfg(not(target_arch = "x86_64"))]
fn read() -> u64 {
    unreachable!("only an x86-64 machine runs guests")
}
