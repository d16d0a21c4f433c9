//! A Rust program that carries its own agent, so it needs no `perftap run`, and that has a region.
//!
//! Start it with `cargo run --release --bin embedded`, and type the command that it prints into
//! another terminal. It works until its input ends (Ctrl-D).

use std::hint::black_box;

use perftap_agent::{Agent, region};

/// The longest Collatz chain that starts below `limit`.
#[inline(never)]
fn longest_chain(limit: u64) -> usize {
    let next = |n: &u64| (*n > 1).then(|| if n.is_multiple_of(2) { n / 2 } else { 3 * n + 1 });
    (1..limit).map(|start| std::iter::successors(Some(start), next).count()).max().unwrap_or(0)
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let session = std::env::var("PERFTAP_SESSION").unwrap_or_else(|_| "collatz".into());
    let _agent = Agent::start(&session)?;
    println!("working; try: perftap record -s {session} --for 2s");

    let input = std::thread::spawn(|| std::io::read_to_string(std::io::stdin()));
    while !input.is_finished() {
        let _search = region("search");
        black_box(longest_chain(black_box(50_000)));
    }
    Ok(())
}
