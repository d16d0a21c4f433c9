//! Blocks a thread in each of the standard library's kinds of wait, and ends with its input.

use std::io::Read;
use std::os::unix::net::UnixStream;
use std::sync::{Condvar, Mutex, mpsc};
use std::thread;
use std::time::Duration;

static HELD: Mutex<()> = Mutex::new(());

fn main() {
    let _held = HELD.lock();
    let (_sender, receiver) = mpsc::channel::<()>();
    let (_peer, mut socket) = UnixStream::pair().unwrap();
    thread::spawn(|| drop(HELD.lock()));
    thread::spawn(move || receiver.recv());
    thread::spawn(move || socket.read(&mut [0]));
    thread::spawn(|| drop(Condvar::new().wait(Mutex::new(()).lock().unwrap())));
    thread::spawn(|| thread::spawn(|| thread::sleep(Duration::MAX)).join());
    println!("ready");
    std::io::stdin().read_to_end(&mut Vec::new()).unwrap();
}
