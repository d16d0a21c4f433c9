//! A Rust program that starts its own agent, so that it needs no `perftap run`, and marks a region.
//!
//! Start it with `cargo run --release --bin embedded`, and type the command that it prints into
//! another terminal. It works until its input ends (Ctrl-D).

use std::hint::black_box;

use perftap_agent::{Agent, region};

/// Returns the length of the longest Collatz chain that starts below `limit`.
#[inline(never)]
fn longest_chain(limit: u64) -> usize {
    let mut longest = 0;
    for start in 1..limit {
        let mut value = start;
        let mut length = 1;
        while value > 1 {
            value = if value.is_multiple_of(2) { value / 2 } else { 3 * value + 1 };
            length += 1;
        }
        longest = longest.max(length);
    }
    longest
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let session = std::env::var("PERFTAP_SESSION").unwrap_or_else(|_| "collatz".into());
    // The agent runs until this guard is dropped.
    let _agent = Agent::start(&session)?;
    println!("working; try: perftap record -s {session} --for 2s");

    let input = std::thread::spawn(|| std::io::read_to_string(std::io::stdin()));
    while !input.is_finished() {
        // The region ends with each iteration, when this guard is dropped.
        let _search = region("search");
        black_box(longest_chain(black_box(50_000)));
    }
    Ok(())
}
