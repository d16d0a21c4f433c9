//! A channel with many senders and one receiver, which behaves as `std::sync::mpsc::channel` does.
//!
//! The standard one brings about 10 KiB of code for each type of message, and every process of a job maps the
//! agent's code. The agent's channels carry only a few messages for each window.

use std::collections::VecDeque;
use std::sync::mpsc::{RecvError, RecvTimeoutError, SendError};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

/// This many messages fit without an allocation, for which a sender might wait while it holds the lock.
const INITIAL_CAPACITY: usize = 4;

struct Shared<T> {
    state: Mutex<State<T>>,
    changed: Condvar,
}

struct State<T> {
    /// This is `None` once the receiver has been dropped.
    queue: Option<VecDeque<T>>,
    senders: usize,
}

pub struct Sender<T>(Arc<Shared<T>>);

/// As an iterator, this yields messages until all senders have been dropped.
pub struct Receiver<T>(Arc<Shared<T>>);

pub fn channel<T>() -> (Sender<T>, Receiver<T>) {
    let state = State { queue: Some(VecDeque::with_capacity(INITIAL_CAPACITY)), senders: 1 };
    let shared = Arc::new(Shared { state: Mutex::new(state), changed: Condvar::new() });
    (Sender(Arc::clone(&shared)), Receiver(shared))
}

impl<T> Shared<T> {
    fn lock(&self) -> MutexGuard<'_, State<T>> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl<T> Sender<T> {
    /// Fails if the receiver has been dropped.
    pub fn send(&self, message: T) -> Result<(), SendError<T>> {
        match &mut self.0.lock().queue {
            Some(queue) => queue.push_back(message),
            None => return Err(SendError(message)),
        }
        self.0.changed.notify_one();
        Ok(())
    }
}

impl<T> Clone for Sender<T> {
    fn clone(&self) -> Self {
        self.0.lock().senders += 1;
        Self(Arc::clone(&self.0))
    }
}

impl<T> Drop for Sender<T> {
    fn drop(&mut self) {
        self.0.lock().senders -= 1;
        self.0.changed.notify_one();
    }
}

impl<T> Receiver<T> {
    /// Waits for a message, and fails if there is none and all senders have been dropped.
    pub fn recv(&self) -> Result<T, RecvError> {
        self.recv_timeout(Duration::MAX).map_err(|_| RecvError)
    }

    pub fn recv_timeout(&self, timeout: Duration) -> Result<T, RecvTimeoutError> {
        let must_wait =
            |state: &mut State<T>| state.senders > 0 && state.queue.as_ref().is_some_and(VecDeque::is_empty);
        let waited = self.0.changed.wait_timeout_while(self.0.lock(), timeout, must_wait);
        let (mut state, _) = waited.unwrap_or_else(PoisonError::into_inner);
        match state.queue.as_mut().and_then(VecDeque::pop_front) {
            Some(message) => Ok(message),
            None if state.senders == 0 => Err(RecvTimeoutError::Disconnected),
            None => Err(RecvTimeoutError::Timeout),
        }
    }
}

impl<T> Iterator for Receiver<T> {
    type Item = T;

    fn next(&mut self) -> Option<T> {
        self.recv().ok()
    }
}

impl<T> Drop for Receiver<T> {
    /// Drops the waiting messages, since one may hold the sender of a reply that another thread waits for.
    fn drop(&mut self) {
        let waiting = self.0.lock().queue.take();
        drop(waiting);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_message_arrives_before_the_end() {
        let (sender, receiver) = channel();
        assert_eq!(receiver.recv_timeout(Duration::from_millis(1)), Err(RecvTimeoutError::Timeout));
        for sender in vec![sender; 4] {
            std::thread::spawn(move || (1..=1000).try_for_each(|number| sender.send(number)));
        }
        assert_eq!(receiver.sum::<u32>(), 4 * 500_500);
    }

    #[test]
    fn nobody_waits_for_the_reply_of_a_receiver_that_has_gone() {
        let ((tasks, submitted), (reply, replies)) = (channel(), channel::<()>());
        assert!(tasks.send(reply.clone()).is_ok());
        drop(submitted);
        assert!(tasks.send(reply).is_err());
        assert_eq!(replies.recv_timeout(Duration::MAX), Err(RecvTimeoutError::Disconnected));
    }
}
