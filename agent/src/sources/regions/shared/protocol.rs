//! The datagrams between a thread and its agent's region server. Each has a few words, and may carry
//! descriptors. An empty reply is a refusal, unless the request expects no words.
//!
//! The socket is in the abstract namespace, so it leaves no file, but anyone can write to it. Each side
//! therefore checks the sender's credentials, which the kernel attaches.

use std::io::{IoSlice, IoSliceMut};
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::socket::{
    self, AddressFamily, ControlMessage, ControlMessageOwned, MsgFlags, SockFlag, SockType, UnixAddr,
    UnixCredentials, sockopt,
};
use perftap_common::control::Slot;
use perftap_common::process::Pid;

/// The longest that a thread waits for an agent that does not answer.
pub const REPLY_TIMEOUT: Duration = Duration::from_secs(3);

/// The most buffers that one agent has at a time.
pub const MAX_BUFFERS: usize = 1024;

/// Each open range takes a buffer, and ranges that are never ended must not use them all up.
pub const MAX_OPEN_RANGES: usize = MAX_BUFFERS / 2;

/// A thread has one counter group for the events that need no PMU, and the others for those that do.
pub const MAX_GROUPS: usize = 4;

/// The most members that a group can have for its thread to read them in user space. Each takes a page.
pub const MAX_MAPPED_MEMBERS: usize = MAX_GROUPS;

const MAX_WORDS: usize = 4 + 2 * MAX_GROUPS;

/// The number by which an agent knows one of the buffers that it has handed out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct BufferId(pub u64);

/// What a thread asks of its agent.
#[derive(Clone, Copy)]
pub enum ThreadRequest {
    /// Asks for a buffer. The reply is its id, together with its file.
    NewBuffer,
    /// Asks to take part in the open window. The reply is the window's generation, followed by the width
    /// and the event id of each counter group. It carries the leader of each group whose id is not 0.
    /// If one group can be read in user space, the reply ends with that group's index.
    JoinWindow(BufferId),
    /// Reports that the thread is about to enter the trigger's region. The reply is empty, and comes once
    /// any window that this entry triggers is open.
    ReportEntry { buffer: BufferId, name_hash: u64 },
    /// Asks for the members of the group that can be read in user space. The reply is the event id of
    /// that group, together with its members.
    BorrowMembers(BufferId),
    /// Asks for a dump of a process. A controller sends this if only the agent may read that process. The reply
    /// carries a file with one recording frame.
    Dump(Pid),
    /// Asks for a trace buffer for a GPU runtime. The reply carries its file.
    NewTraceBuffer,
}

impl ThreadRequest {
    const NEW_BUFFER: u64 = 1;
    const JOIN_WINDOW: u64 = 2;
    const REPORT_ENTRY: u64 = 3;
    const BORROW_MEMBERS: u64 = 4;
    const DUMP: u64 = 5;
    const NEW_TRACE_BUFFER: u64 = 6;

    fn encode(self) -> Vec<u64> {
        match self {
            Self::NewBuffer => vec![Self::NEW_BUFFER],
            Self::JoinWindow(buffer) => vec![Self::JOIN_WINDOW, buffer.0],
            Self::ReportEntry { buffer, name_hash } => vec![Self::REPORT_ENTRY, buffer.0, name_hash],
            Self::BorrowMembers(buffer) => vec![Self::BORROW_MEMBERS, buffer.0],
            Self::Dump(pid) => vec![Self::DUMP, pid.0.into()],
            Self::NewTraceBuffer => vec![Self::NEW_TRACE_BUFFER],
        }
    }

    pub fn decode(words: &[u64]) -> Option<Self> {
        match *words {
            [Self::NEW_BUFFER] => Some(Self::NewBuffer),
            [Self::JOIN_WINDOW, id] => Some(Self::JoinWindow(BufferId(id))),
            [Self::REPORT_ENTRY, id, name_hash] => {
                Some(Self::ReportEntry { buffer: BufferId(id), name_hash })
            }
            [Self::BORROW_MEMBERS, id] => Some(Self::BorrowMembers(BufferId(id))),
            [Self::DUMP, pid] => Some(Self::Dump(Pid(pid.try_into().ok()?))),
            [Self::NEW_TRACE_BUFFER] => Some(Self::NewTraceBuffer),
            _ => None,
        }
    }
}

/// A reply that is yet to be sent. Its descriptors must stay open until then.
#[derive(Default)]
pub struct Reply {
    pub words: Vec<u64>,
    pub descriptors: Vec<RawFd>,
}

/// A datagram that has been received.
pub struct Message {
    pub words: Vec<u64>,
    pub descriptors: Vec<OwnedFd>,
    pub sender: UnixCredentials,
    pub reply_address: Option<UnixAddr>,
}

/// Returns the address of the region server of the agent that has `slot`.
pub fn server_address(slot: &Slot) -> nix::Result<UnixAddr> {
    let name = format!("perftap-regions.{}.{}.{}", slot.process.pid, slot.process.started, slot.joined_ns);
    UnixAddr::new_abstract(name.as_bytes())
}

/// Opens a non-blocking socket that receives its senders' credentials.
pub fn bind(address: &UnixAddr) -> nix::Result<OwnedFd> {
    let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
    let socket = socket::socket(AddressFamily::Unix, SockType::Datagram, flags, None)?;
    socket::setsockopt(&socket, sockopt::PassCred, &true)?;
    socket::bind(socket.as_raw_fd(), address)?;
    Ok(socket)
}

pub fn send(
    socket: &OwnedFd,
    to: Option<&UnixAddr>,
    words: &[u64],
    descriptors: &[RawFd],
) -> nix::Result<()> {
    let bytes: Vec<u8> = words.iter().flat_map(|word| word.to_ne_bytes()).collect();
    let rights = [ControlMessage::ScmRights(descriptors)];
    socket::sendmsg(socket.as_raw_fd(), &[IoSlice::new(&bytes)], &rights, MsgFlags::MSG_NOSIGNAL, to)?;
    Ok(())
}

/// Receives a request. If it carries descriptors, the kernel drops them, and this fails.
pub fn receive_request(socket: &OwnedFd) -> nix::Result<Message> {
    receive(socket, &mut nix::cmsg_space!(UnixCredentials))
}

fn receive_reply(socket: &OwnedFd) -> nix::Result<Message> {
    receive(socket, &mut nix::cmsg_space!(UnixCredentials, [RawFd; MAX_GROUPS]))
}

fn receive(socket: &OwnedFd, control_space: &mut [u8]) -> nix::Result<Message> {
    let mut bytes = [[0; 8]; MAX_WORDS];
    let mut slices = [IoSliceMut::new(bytes.as_flattened_mut())];
    let received =
        socket::recvmsg(socket.as_raw_fd(), &mut slices, Some(control_space), MsgFlags::MSG_CMSG_CLOEXEC)?;
    let (mut sender, mut descriptors) = (None, Vec::new());
    for control in received.cmsgs()? {
        match control {
            ControlMessageOwned::ScmCredentials(credentials) => sender = Some(credentials),
            ControlMessageOwned::ScmRights(numbers) => {
                // SAFETY: the kernel has just created these descriptors, so nothing else owns them.
                descriptors.extend(numbers.into_iter().map(|number| unsafe { OwnedFd::from_raw_fd(number) }));
            }
            _ => {}
        }
    }
    let (length, reply_address) = (received.bytes / 8, received.address);
    let words = bytes[..length].iter().copied().map(u64::from_ne_bytes).collect();
    Ok(Message { words, descriptors, sender: sender.ok_or(Errno::EPROTO)?, reply_address })
}

/// Sends a thread's requests to a region server. It holds no descriptor between two requests.
#[derive(Clone, Copy)]
pub struct RegionClient {
    server: UnixAddr,
    /// The user that replies must come from.
    uid: u32,
}

impl RegionClient {
    /// Returns a client for the agent that has `slot`, which must run as the same user as the caller.
    pub fn new(slot: &Slot) -> nix::Result<Self> {
        Ok(Self { server: server_address(slot)?, uid: nix::unistd::geteuid().as_raw() })
    }

    /// Sends a request and waits for the reply. Fails with `ECONNREFUSED` if the server is not running.
    pub fn request(&self, request: ThreadRequest) -> nix::Result<Message> {
        // The kernel makes up an address for an unnamed socket, to which the reply can go.
        let socket = bind(&UnixAddr::new_unnamed())?;
        socket::connect(socket.as_raw_fd(), &self.server)?;
        let (words, deadline) = (request.encode(), Instant::now() + REPLY_TIMEOUT);
        retry_until(deadline, &socket, PollFlags::POLLOUT, || send(&socket, None, &words, &[]))?;
        let reply = retry_until(deadline, &socket, PollFlags::POLLIN, || receive_reply(&socket))?;
        if reply.sender.uid() == self.uid { Ok(reply) } else { Err(Errno::EACCES) }
    }
}

/// Repeats `attempt` while it would block, and waits for `event` on the socket in between.
fn retry_until<T>(
    deadline: Instant,
    socket: &OwnedFd,
    event: PollFlags,
    attempt: impl Fn() -> nix::Result<T>,
) -> nix::Result<T> {
    loop {
        match (attempt(), deadline.checked_duration_since(Instant::now())) {
            (Err(Errno::EAGAIN), Some(left)) => {
                let timeout = PollTimeout::try_from(left).unwrap_or(PollTimeout::ZERO);
                let _ = poll(&mut [PollFd::new(socket.as_fd(), event)], timeout);
            }
            (outcome, _) => return outcome,
        }
    }
}
