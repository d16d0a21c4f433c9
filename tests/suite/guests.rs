//! A guest runs the test that asks for it, and only a test that has passed there passes.

use std::fs;

use perftap_tests::*;

/// Runs the calling test in the guest that boots fastest.
fn outcome_in_a_guest(more_filters: &[&str]) -> Option<Result<(), GuestError>> {
    let (guest, thread) = (Guest::pmu(), std::thread::current());
    guest.is_available().then(|| guest.try_run(&[&[thread.name().unwrap()], more_filters].concat()))
}

#[test]
fn a_test_that_fails_in_the_guest_fails() {
    assert!(!is_in_guest(), "this failure is intended");
    if let Some(outcome) = outcome_in_a_guest(&[]) {
        assert_eq!(outcome, Err(GuestError::Failed { status: 101 }));
    }
}

#[test]
fn a_test_that_is_skipped_in_the_guest_fails() {
    if is_in_guest() {
        assert!(!have_program("cc"));
    } else if let Some(outcome) = outcome_in_a_guest(&[]) {
        assert!(matches!(&outcome, Err(GuestError::Skipped(why)) if why.contains("needs cc")), "{outcome:?}");
    }
}

#[test]
fn a_filter_that_matches_no_test_fails() {
    if !is_in_guest()
        && let Some(outcome) = outcome_in_a_guest(&["no_such_module::"])
    {
        assert_eq!(outcome, Err(GuestError::NoSuchTest { filter: "no_such_module::".into() }));
    }
}

#[test]
fn a_kernel_panic_fails_the_test_and_shows_the_console() {
    if is_in_guest() {
        fs::write("/proc/sysrq-trigger", "c").unwrap();
    } else if let Some(outcome) = outcome_in_a_guest(&[]) {
        let Err(GuestError::Crashed { console }) = outcome else { panic!("{outcome:?}") };
        assert_says(&console, &["Kernel panic"]);
    }
}

/// An ordinary user measures a host in the guest, and the guest's sysctls take effect.
fn measures_a_host(guest: Guest) {
    if !guest.hosts(&["worker.c"]).sysctl("kernel.perf_event_max_stack", "100").enter() {
        return;
    }
    assert_eq!(fs::read_to_string("/proc/sys/kernel/perf_event_max_stack").unwrap(), "100\n");
    let lab = Lab::new();
    let mut job = lab.worker("");
    lab.start("");
    job.have_done("touch 10000");
    assert_near(lab.stop().count("page-faults"), 10_000, 0.01);
}

#[test]
fn an_aarch64_guest_measures_a_host() {
    measures_a_host(Guest::pmu());
}

#[test]
fn an_x86_64_guest_measures_a_host() {
    measures_a_host(Guest::x86_64().oldest_kernel());
}
