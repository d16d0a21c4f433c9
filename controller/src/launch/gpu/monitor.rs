//! The *monitor*: one process for each session and node, which reads the figures of the node's GPUs for the agents.
//!
//! It runs as the hidden verb `gpu-monitor`, with its listening socket as its standard input. It touches the devices only
//! while some agent is connected, and ends with its session.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::process::Stdio;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::Result;
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::socket::{self, AddressFamily, Backlog, MsgFlags, SockFlag, SockType, UnixAddr, sockopt};
use nix::unistd::{ForkResult, fork, geteuid};
use perftap_common::clock;
use perftap_common::control::Session;
use perftap_common::gpu::monitor::Report;
use perftap_common::name::Segment;

use super::devices::Devices;
use super::reading::GpuReading;
use crate::launch::daemon::daemonize;
use crate::launch::hidden_verb;

/// The devices update their figures about this often.
const REPORT_INTERVAL: Duration = Duration::from_millis(100);
const IDLE_INTERVAL: Duration = Duration::from_secs(1);

/// A launcher starts the monitor before its session exists, and an agent is away during an `exec`.
const SESSION_TIMEOUT: Duration = Duration::from_secs(3);

/// NVML is slow to open, so it is kept for this long after a window.
const CLOSE_DELAY: Duration = Duration::from_secs(10);

const FLAGS: SockFlag = SockFlag::SOCK_CLOEXEC.union(SockFlag::SOCK_NONBLOCK);

/// Returns the name of the monitor's socket, or `None` if the node has no GPU or the monitor cannot be started.
pub fn ensure_running(segment: &Segment) -> Option<String> {
    if !Devices::may_exist() {
        return None;
    }
    // A segment's name can be longer than a socket's.
    let mut hash = DefaultHasher::new();
    segment.to_string().hash(&mut hash);
    let name = format!("perftap-gpus.{}.{:016x}", geteuid(), hash.finish());
    if let Err(error) = start(&name, segment) {
        log::warn!("cannot start the monitor of the GPUs: {error}");
        return None;
    }
    Some(name)
}

fn start(name: &str, segment: &Segment) -> Result<()> {
    let address = UnixAddr::new_abstract(name.as_bytes())?;
    let socket = socket::socket(AddressFamily::Unix, SockType::SeqPacket, FLAGS, None)?;
    match socket::bind(socket.as_raw_fd(), &address) {
        // Another rank has started one. A connection keeps it from ending before this launcher's agent has joined.
        Err(Errno::EADDRINUSE) => {
            let _ = socket::connect(socket.as_raw_fd(), &address);
            return Ok(());
        }
        bound => bound?,
    }
    socket::listen(&socket, Backlog::MAXCONN)?;
    let mut command = hidden_verb::command("gpu-monitor");
    command.arg(segment.to_string());
    command
        .env_clear()
        .envs(std::env::var_os("LD_LIBRARY_PATH").map(|path| ("LD_LIBRARY_PATH", path)))
        .current_dir("/");
    // The child forks and exits at once. The wait fails if SIGCHLD is ignored, which does no harm.
    let _ = command.stdin(socket).stdout(Stdio::null()).stderr(Stdio::null()).spawn()?.wait();
    Ok(())
}

/// Forks. The parent returns at once, and the child is the monitor until its session has ended.
///
/// # Safety
///
/// The process must have only one thread, and nothing in it may own a descriptor above 2.
pub unsafe fn serve(segment: &Segment) -> Result<()> {
    // The monitor must be an orphan, since a child of the job would turn up in the job's `wait`.
    // SAFETY: The caller guarantees that the process has only one thread.
    if let ForkResult::Parent { .. } = unsafe { fork() }? {
        return Ok(());
    }
    let is_terminated = Arc::new(AtomicBool::new(false));
    // SAFETY: The caller guarantees that nothing owns a descriptor above 2.
    unsafe { daemonize(&is_terminated) }?;
    let listener = std::io::stdin();
    let mut clients = Vec::new();
    let mut meter = None;
    let (mut last_needed, mut last_read) = (Instant::now(), Instant::now());
    while !is_terminated.load(Ordering::Relaxed) {
        if clients.is_empty() {
            let _ = poll(
                &mut [PollFd::new(listener.as_fd(), PollFlags::POLLIN)],
                PollTimeout::try_from(IDLE_INTERVAL)?,
            );
        } else {
            std::thread::sleep(REPORT_INTERVAL);
        }
        let had_clients = !clients.is_empty();
        if accept_all(&listener, &mut clients)
            || had_clients
            || Session::read(segment).is_ok_and(|session| session.is_live())
        {
            last_needed = Instant::now();
        }
        clients.retain(is_connected);
        if clients.is_empty() {
            if last_read.elapsed() > CLOSE_DELAY {
                meter = None;
            }
            if last_needed.elapsed() > SESSION_TIMEOUT {
                break;
            }
            continue;
        }
        let report = meter.get_or_insert_with(Meter::open).read().encode();
        last_read = Instant::now();
        // The first report would cover the time in which nobody was connected.
        if !had_clients {
            continue;
        }
        // An agent that has not read its earlier reports goes without this one.
        for client in &clients {
            let _ = socket::send(client.as_raw_fd(), &report, MsgFlags::MSG_NOSIGNAL);
        }
    }
    Ok(())
}

/// Returns whether this user has connected.
fn accept_all(listener: &impl AsFd, clients: &mut Vec<OwnedFd>) -> bool {
    let before = clients.len();
    while let Ok(client) = socket::accept4(listener, FLAGS) {
        // A job that root has launched may have changed its user since.
        let is_allowed = |uid| geteuid().is_root() || uid == geteuid().as_raw();
        if socket::getsockopt(&client, sockopt::PeerCredentials).is_ok_and(|peer| is_allowed(peer.uid())) {
            clients.push(client);
        }
    }
    clients.len() > before
}

/// An agent sends nothing, so a read returns only once it has gone.
fn is_connected(client: &OwnedFd) -> bool {
    socket::recv(client.as_raw_fd(), &mut [0], MsgFlags::empty()) == Err(Errno::EAGAIN)
}

/// The open devices, and their latest readings.
struct Meter {
    devices: Devices,
    latest: Vec<GpuReading>,
    latest_ns: u64,
}

impl Meter {
    fn open() -> Self {
        Self { devices: Devices::open(), latest: Vec::new(), latest_ns: 0 }
    }

    /// Returns the figures since the previous call.
    fn read(&mut self) -> Report {
        let readings = self.devices.read_all();
        let now_ns = clock::monotonic_ns();
        let pairs = readings.iter().zip(&self.latest);
        let report = Report {
            from_ns: self.latest_ns,
            until_ns: now_ns,
            gpus: pairs
                .map(|(now, then)| (now.gpu.clone(), now.figures_since(then, now_ns - self.latest_ns)))
                .collect(),
            why_none: self.devices.why_none(),
        };
        (self.latest, self.latest_ns) = (readings, now_ns);
        report
    }
}
