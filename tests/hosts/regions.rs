//! Does known amounts of work in regions. Answers as `regions.c` does, to fewer commands.

use std::hint::black_box;
use std::sync::atomic::{AtomicI64, Ordering};
use std::time::Instant;

use perftap_agent::{Agent, region};

static WATCHED: AtomicI64 = AtomicI64::new(0);

/// A page fault for each page, and a store to the watched word for every five.
fn work(pages: usize) {
    let (access, kind) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
    // SAFETY: the memory is mapped here, written within its length, and unmapped.
    unsafe {
        let memory = libc::mmap(std::ptr::null_mut(), pages * 4096, access, kind, -1, 0);
        libc::madvise(memory, pages * 4096, libc::MADV_NOHUGEPAGE);
        (0..pages).for_each(|page| memory.cast::<u8>().add(page * 4096).write_volatile(1));
        libc::munmap(memory, pages * 4096);
    }
    (0..pages / 5).for_each(|_| black_box(&WATCHED).store(1, Ordering::Relaxed));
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

fn unwind() {
    let _outer = region("outer");
    let _ = std::panic::catch_unwind(|| {
        let _doomed = region("doomed");
        std::mem::forget(region("forgotten"));
        std::panic::resume_unwind(Box::new(()));
    });
    drop(region("after"));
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
            "window" => perftap_agent::window(text).map(|_window| nest()).unwrap(),
            "time" => {
                let (pairs, began) = (text.parse::<u32>().unwrap(), Instant::now());
                (0..pairs).for_each(|_| drop(region(black_box("solve"))));
                answer = (began.elapsed().as_secs_f64() * 1e9 / f64::from(pairs)).to_string();
            }
            _ => panic!("{line}"),
        }
        println!("{answer}");
    }
}
