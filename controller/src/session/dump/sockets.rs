//! Gives the sockets that threads wait on their addresses, from the tables in `/proc/PID/net`.

use std::collections::HashMap;
use std::fs;
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;

use perftap_common::process::Pid;
use perftap_common::recording::dump::{Awaited, Dump};

/// The table of unix sockets is the quickest to read, so it comes first.
const TABLES: [&str; 5] = ["unix", "tcp", "tcp6", "udp", "udp6"];

/// The descriptions of sockets by their inodes, for each table of each network namespace that has been read.
type KnownSockets = HashMap<(PathBuf, &'static str), HashMap<String, String>>;

/// Replaces each `socket:[INODE]` in the dumps with a description.
pub fn describe_all(dumps: &mut [Dump]) {
    let mut known = KnownSockets::new();
    for process in dumps.iter_mut().flat_map(|dump| &mut dump.processes) {
        for thread in &mut process.threads {
            let Some(Awaited::Descriptors(targets)) = &mut thread.awaited else { continue };
            for target in targets {
                if let Some(description) = describe(process.pid, target, &mut known) {
                    *target = description;
                }
            }
        }
    }
}

fn describe(pid: Pid, target: &str, known: &mut KnownSockets) -> Option<String> {
    let inode = target.strip_prefix("socket:[")?.strip_suffix(']')?;
    let namespace = fs::read_link(format!("/proc/{pid}/ns/net")).ok()?;
    TABLES.into_iter().find_map(|table| {
        let read = || {
            let bytes = fs::read(format!("/proc/{pid}/net/{table}")).unwrap_or_default();
            String::from_utf8_lossy(&bytes).lines().filter_map(|line| parse_row(table, line)).collect()
        };
        known.entry((namespace.clone(), table)).or_insert_with(read).get(inode).cloned()
    })
}

/// Returns a socket's inode and its description.
fn parse_row(table: &str, line: &str) -> Option<(String, String)> {
    let fields = Vec::from_iter(line.split_whitespace());
    if table == "unix" {
        let (inode, path) = (fields.get(6)?, fields[7..].join(" "));
        return Some((
            inode.to_string(),
            format!("unix socket {}", if path.is_empty() { inode } else { &*path }),
        ));
    }
    let (local, remote) = (parse_address(fields.get(1)?)?, parse_address(fields.get(2)?)?);
    let peer = if remote.port() == 0 { String::new() } else { format!(" to {remote}") };
    Some((fields.get(9)?.to_string(), format!("{} socket {local}{peer}", &table[..3])))
}

/// The kernel prints an address as words of 32 bits in the machine's own order.
fn parse_address(text: &str) -> Option<SocketAddr> {
    let (address, port) = text.split_once(':')?;
    let mut bytes = Vec::new();
    for start in (0..address.len()).step_by(8) {
        bytes.extend(u32::from_str_radix(address.get(start..start + 8)?, 16).ok()?.to_ne_bytes());
    }
    let address = match <[u8; 4]>::try_from(&bytes[..]) {
        Ok(bytes) => IpAddr::from(bytes),
        Err(_) => IpAddr::from(<[u8; 16]>::try_from(bytes).ok()?).to_canonical(),
    };
    Some(SocketAddr::new(address, u16::from_str_radix(port, 16).ok()?))
}
