//! `record`: one window, for a time or over a whole command.

use std::io::{self, Read};
use std::os::unix::net::UnixStream;
use std::path::Path;

use anyhow::{Context, anyhow};
use nix::unistd::{ForkResult, fork};
use perftap_agent::outside::{Outside, raise_limits};
use perftap_common::control::{Client, START, STOP, Session, Started};
use perftap_common::name::SessionName;
use perftap_common::process::{Pid, Stat};
use perftap_common::recording::WindowNumber;
use perftap_common::spec::Changes;

use super::control::{excuse, prepare, spread, summarize, windows_after};
use crate::cli::arguments::{Record, Start};
use crate::launch::job::{self, Plan};
use crate::launch::program;
use crate::launch::signal_forwarding::Relay;
use crate::session::find;
use crate::support::failure::{self, Failure, Outcome};
use crate::support::{console, shared_library};

pub fn record(record: &Record) -> Outcome {
    let setup = &record.setup;
    let usage = match (record.command.is_empty(), record.start.when.duration) {
        (false, _) if record.start.control.forward.forward_shm.is_some() => {
            "AMD's agent is not there before its job is; use `perftap run --forward-shm`"
        }
        _ if record.start.when.last.is_some() => {
            "a flight recorder has no end to wait for; use `perftap start --last`"
        }
        (false, _) if record.start.control.place.is_elsewhere() => {
            "--job and --hosts are for a job that is running; launch its ranks with `srun perftap run -- CMD`"
        }
        (false, _) => return over_command(record),
        (true, None) => "say what to record: --for TIME on a session's job, or -- CMD",
        (true, Some(_)) if setup.output.is_some() || setup.poll.is_some() || setup.flush.is_some() => {
            "-o, --poll and --flush are fixed when a session begins; give them to `perftap run` or `perftap attach`"
        }
        (true, Some(_)) => return for_a_time(&record.start),
    };
    Err(Failure::Usage(usage.into()).into())
}

fn for_a_time(start: &Start) -> Outcome {
    start.when.check()?;
    // Ctrl-C closes the window early and prints it.
    let is_cancelled = console::watch_for_interrupt()?;
    if let Some(spread) = spread(&start.control, find::LAUNCH_GRACE)? {
        return spread.record(start, is_cancelled);
    }
    let (mut client, request) = prepare(start)?;
    let started = client.start(&request)?.if_new()?;
    let forwarded = client.forward(START);
    excuse(client.see_through(&started, is_cancelled), &start.control)?;
    let forwarded = forwarded.and_then(|()| client.forward(STOP));
    let summary = summarize(&client, &windows_of(&client, &started), start.control.format);
    forwarded.and(excuse(client.check_ranks(), &start.control))?;
    summary
}

fn windows_of(client: &Client, started: &Started) -> Vec<WindowNumber> {
    let windows = started
        .order
        .as_ref()
        .map_or_else(|| windows_after(client, started.after), |order| vec![order.window]);
    if windows.is_empty() {
        console::tell("no window was opened: its time or its trigger did not come");
    }
    windows
}

/// Collects from this process, so it works for any program, and sees the command to its very end.
fn over_command(record: &Record) -> Outcome {
    let Record { setup, command, start } = record;
    let name = SessionName::after_program(Path::new(&command[0]));
    let mut plan = Plan::new(&start.control.which, setup, None, &start.what, name.clone())?;
    if find::named(&start.control.which)?.is_none() {
        // Two recordings of the same program must not become one session.
        plan.settings.segment = plan.variables.segment(&format!("{name}-{}", Pid::current()).parse()?)?;
    }
    let request = start.when.request(&plan.settings.defaults, Changes::default(), 0)?;
    program::locate(&command[0])?;
    plan.check_output()?;

    let mut environment = std::env::vars_os().collect();
    job::send_nvtx_to(shared_library::path().ok().as_deref(), &mut environment);

    // The child waits here until the window is open, and its `exec` then enables the events. Unlike
    // a read of a pipe, receiving from a socket is not counted in its `read-bytes`.
    let (mut gate, mut opener) = UnixStream::pair()?;
    // SAFETY: this process has one thread.
    let ForkResult::Parent { child } = unsafe { fork() }? else {
        drop(opener);
        // With nothing to read, our parent has failed and said why.
        gate.read_exact(&mut [0]).unwrap_or_else(|_| std::process::exit(1));
        return Ok(failure::report(&job::exec(command, environment).into()));
    };
    let relay = Relay::new()?;
    raise_limits();
    let target = Stat::read(Pid(child.as_raw().cast_unsigned())).context("/proc is not mounted; mount it")?;
    let agent = Outside::start(plan.settings.clone(), target.id).map_err(|failure| anyhow!(failure))?;
    let mut client =
        Client::new(Session::read(&plan.settings.segment)?, start.control.timeout).telling(console::tell);
    let started = client.start(&request)?;
    io::Write::write_all(&mut opener, &[1])?;

    let status = relay.wait_for_end(child)?;
    let stopped = if started.is_new { client.stop(started.order_id()).map(drop) } else { Ok(()) };
    drop(agent);
    relay.release()?;
    // The command's status is what a script asks about, so our own troubles are only said.
    let summary = summarize(&client, &windows_of(&client, &started), start.control.format).map(drop);
    summary.and(stopped.map_err(Into::into)).unwrap_or_else(|error| console::tell(&format!("{error:#}")));
    Ok(status)
}
