//! The datagrams between a thread and its agent's desk: a few words, and descriptors.
//!
//! The socket is in the abstract namespace, which leaves no file and which anyone can write to. So
//! each side goes by the sender's credentials, which the kernel attaches.

use std::io::{IoSlice, IoSliceMut};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::socket::{
    self, AddressFamily, ControlMessage, ControlMessageOwned, MsgFlags, SockFlag, SockType, UnixAddr,
    UnixCredentials, sockopt,
};
use perftap_common::control::Slot;

/// The longest that a thread is held up by an agent that does not answer.
pub const PATIENCE: Duration = Duration::from_secs(3);

/// One for what needs no PMU, and one for each kind of core.
pub const MAX_GROUPS: usize = 4;

const MAX_WORDS: usize = 4 + 2 * MAX_GROUPS;

/// Asks for a sheet. The answer is its number, with its file.
pub const SHEET: u64 = 1;

/// With a sheet's number, asks to take part in its signal's turn. The answer is the turn,
/// and each group's width and id, with the leaders whose id is not 0.
pub const JOIN: u64 = 2;

/// With a sheet's number and its tripwire, says that the thread is about to enter that region. The
/// answer is empty, and comes once any window that this opens is open.
pub const ENTER: u64 = 3;

pub fn address(slot: &Slot) -> nix::Result<UnixAddr> {
    let name = format!("perftap-regions.{}.{}.{}", slot.process.pid, slot.process.started, slot.joined_ns);
    UnixAddr::new_abstract(name.as_bytes())
}

pub struct Message {
    pub words: Vec<u64>,
    pub descriptors: Vec<OwnedFd>,
    pub sender: UnixCredentials,
    pub address: Option<UnixAddr>,
}

/// A socket that never blocks.
pub fn open(address: &UnixAddr) -> nix::Result<OwnedFd> {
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
    socket::sendmsg(socket.as_raw_fd(), &[IoSlice::new(&bytes)], &rights, MsgFlags::MSG_NOSIGNAL, to)
        .map(drop)
}

/// Descriptors beyond `most` are dropped by the kernel, and the message with them.
pub fn receive(socket: &OwnedFd, most: usize) -> nix::Result<Message> {
    let mut bytes = [[0; 8]; MAX_WORDS];
    let mut room = match most {
        0 => nix::cmsg_space!(UnixCredentials),
        _ => nix::cmsg_space!(UnixCredentials, [RawFd; MAX_GROUPS]),
    };
    let mut buffers = [IoSliceMut::new(bytes.as_flattened_mut())];
    let received =
        socket::recvmsg(socket.as_raw_fd(), &mut buffers, Some(&mut room), MsgFlags::MSG_CMSG_CLOEXEC)?;
    let (mut sender, mut descriptors) = (None, Vec::new());
    for control in received.cmsgs()? {
        match control {
            ControlMessageOwned::ScmCredentials(credentials) => sender = Some(credentials),
            ControlMessageOwned::ScmRights(numbers) => {
                // SAFETY: the kernel has just given us these descriptors.
                descriptors.extend(numbers.into_iter().map(|number| unsafe { OwnedFd::from_raw_fd(number) }));
            }
            _ => {}
        }
    }
    let (length, address) = (received.bytes / 8, received.address);
    let words = bytes[..length].iter().copied().map(u64::from_ne_bytes).collect();
    Ok(Message { words, descriptors, sender: sender.ok_or(Errno::EPROTO)?, address })
}

/// A thread's way to a desk. It holds no descriptor between two questions.
#[derive(Clone, Copy)]
pub struct Line {
    pub desk: UnixAddr,
    /// The user that the agent must be.
    pub uid: u32,
}

impl Line {
    /// Fails with `ECONNREFUSED` if the desk is not open.
    pub fn ask(&self, words: &[u64]) -> nix::Result<Message> {
        // With no name given, the kernel makes one up for the answer to go to.
        let socket = open(&UnixAddr::new_unnamed())?;
        socket::connect(socket.as_raw_fd(), &self.desk)?;
        let deadline = Instant::now() + PATIENCE;
        when_ready(&socket, PollFlags::POLLOUT, deadline, || send(&socket, None, words, &[]))?;
        let answer = when_ready(&socket, PollFlags::POLLIN, deadline, || receive(&socket, MAX_GROUPS))?;
        if answer.sender.uid() == self.uid { Ok(answer) } else { Err(Errno::EACCES) }
    }
}

fn when_ready<T>(
    socket: &OwnedFd,
    event: PollFlags,
    deadline: Instant,
    attempt: impl Fn() -> nix::Result<T>,
) -> nix::Result<T> {
    loop {
        match (attempt(), deadline.checked_duration_since(Instant::now())) {
            (Err(Errno::EAGAIN), Some(left)) => {
                let timeout = PollTimeout::try_from(left).unwrap_or(PollTimeout::ZERO);
                let _ = poll(&mut [PollFd::new(std::os::fd::AsFd::as_fd(socket), event)], timeout);
            }
            (outcome, _) => return outcome,
        }
    }
}
