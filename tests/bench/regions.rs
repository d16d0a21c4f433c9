//! Measures what a region's begin and end cost together.

use perftap_tests::*;

use crate::figures::spread;

const ROUNDS: usize = 11;

fn time(job: &mut Job, what: &str, pairs: u32) -> f64 {
    job.ask(&format!("{what} {pairs}")).parse().unwrap()
}

/// Compares a region's cost with bare reads and with PAPI, which needs Debian's libpapi-dev.
pub fn cost() {
    let libraries =
        "-lpapi $(PKG_CONFIG_PATH=$(./perftap lib-path --include-dir) pkg-config --cflags --libs perftap)";
    let c = compile("region_cost.c", "cc", libraries);
    for (language, host) in [("C", &c), ("Rust", &staged("regions-rs"))] {
        for (agent, launcher) in [("no agent", ""), ("an idle agent", "perftap run --")] {
            let lab = Lab::new();
            let mut job = lab.spawn(&format!("exec {launcher} {host}"));
            job.expect("ready");
            let times = (0..ROUNDS).map(|_| time(&mut job, "time", 20_000_000));
            println!("  {language} with {agent}: {} ns", spread(times, 1));
        }
    }

    let lab = Lab::new();
    let window = "--start -F 0 -e task-clock,page-faults";
    let mut measured = lab.run(&format!("{window} -- {c}"));
    let mut in_rust = lab.run(&format!("-- {}", staged("regions-rs")));
    // The bare reads and PAPI get a process that no window counts.
    let mut bare =
        lab.spawn(&format!("PAPI_EVENTS=perf::TASK-CLOCK,perf::PAGE-FAULTS exec {c} 2> /dev/null"));
    bare.expect("ready");
    let calls = (0..ROUNDS).map(|_| time(&mut bare, "calls", 20_000_000));
    println!("  two calls of a library's empty function: {} ns", spread(calls, 1));
    let mut rounds: [Vec<f64>; 5] = Default::default();
    for _ in 0..ROUNDS {
        let reads = time(&mut bare, "reads", 50_000);
        let apart = time(&mut measured, "apart", 50_000) - time(&mut measured, "gaps", 50_000);
        let times = [
            time(&mut measured, "time", 50_000),
            time(&mut in_rust, "time", 50_000),
            apart,
            time(&mut bare, "papi", 50_000),
        ];
        rounds[0].push(reads);
        for (ratios, nanoseconds) in rounds[1..].iter_mut().zip(times) {
            ratios.push(nanoseconds / reads);
        }
    }
    let is_papi_running = rounds[4].iter().all(|ratio| *ratio > 0.0);
    let [reads, c, rust, apart, papi] = rounds.map(|values| spread(values, 2));
    println!("  two bare reads of a group of two: {reads} ns. In a window, against those:");
    println!("  back to back: C {c}, Rust {rust}\n  with work between the calls: C {apart}");
    println!("  PAPI's high-level regions: {}", if is_papi_running { &papi } else { "they do not run here" });
}
