//! Does known amounts of work in regions. It takes some of the commands of `regions.c`, and answers like it.

use std::hint::black_box;
use std::sync::atomic::{AtomicI64, Ordering};
use std::time::Instant;

use perftap_agent::{Agent, instruction_counter, region};

/// The word that the tests watch with a breakpoint event.
static WATCHED: AtomicI64 = AtomicI64::new(0);

/// Causes one page fault for each page, and one store to [`WATCHED`] for every five pages.
fn work(pages: usize) {
    let (access, kind) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
    // SAFETY: the memory is mapped here, written within its length, and unmapped.
    unsafe {
        let memory = libc::mmap(std::ptr::null_mut(), pages * 4096, access, kind, -1, 0);
        libc::madvise(memory, pages * 4096, libc::MADV_NOHUGEPAGE);
        for page in 0..pages {
            memory.cast::<u8>().add(page * 4096).write_volatile(1);
        }
        libc::munmap(memory, pages * 4096);
    }
    for _ in 0..pages / 5 {
        black_box(&WATCHED).store(1, Ordering::Relaxed);
    }
}

fn nest() {
    for _ in 0..3 {
        let _outer = region("outer");
        work(1000);
        for pages in [2000, 250] {
            let _inner = region("inner");
            work(pages);
            let _leaf = region("leaf");
            work(500);
        }
    }
}

/// Panics through a region that has a leaked region open inside it.
fn unwind() {
    let _outer = region("outer");
    let _ = std::panic::catch_unwind(|| {
        let _doomed = region("doomed");
        std::mem::forget(region("forgotten"));
        std::panic::resume_unwind(Box::new(()));
    });
    drop(region("after"));
}

/// Returns the average time of a region's beginning and end, in nanoseconds.
fn time_regions(pairs: u32) -> f64 {
    let began = Instant::now();
    for _ in 0..pairs {
        drop(region(black_box("solve")));
    }
    began.elapsed().as_secs_f64() * 1e9 / f64::from(pairs)
}

/// Returns what `instruction_counter` counts between a start and an immediate end.
#[inline(never)]
fn count_empty_pair() -> u64 {
    instruction_counter::end(instruction_counter::start().unwrap()).unwrap()
}

fn main() {
    let mut agent = None;
    println!("ready");
    for line in std::io::stdin().lines().map(Result::unwrap) {
        let (verb, text) = line.split_once(' ').unwrap_or((&line, ""));
        let mut answer = "done".to_owned();
        match verb {
            "address" => answer = format!("{:p}", &WATCHED),
            "nest" => nest(),
            "unwind" => unwind(),
            "init" => agent = Some(Agent::start(text).unwrap()),
            "shutdown" => drop(agent.take()),
            "start" => perftap_agent::start(Some(text)).unwrap(),
            "stop" => perftap_agent::stop().unwrap(),
            "window" => {
                let _window = perftap_agent::window(text).unwrap();
                nest();
            }
            "instructions" => answer = count_empty_pair().to_string(),
            "time" => answer = time_regions(text.parse().unwrap()).to_string(),
            _ => panic!("{line}"),
        }
        println!("{answer}");
    }
}
