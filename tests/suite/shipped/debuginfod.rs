//! Debug files come from the servers in `DEBUGINFOD_URLS`. Every server here is the test's own, on loopback.

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};

use perftap_tests::*;

use super::{assert_fully_named, build, record};

const CACHE: &str = ".cache/debuginfod_client";

/// Builds `job` and strips it, and keeps the files that a server would have in `served`. Returns its build id.
fn ship(lab: &Lab) -> String {
    build(lab, "");
    lab.sh("mkdir served; objcopy --only-keep-debug job served/job.debug; strip job; cp job served");
    lab.sh("readelf -n job | sed -n 's/.*Build ID: //p'").out.trim().into()
}

/// What `perftap report` printed.
struct Report {
    window: Window,
    notices: String,
}

fn report(lab: &Lab, variables: &str) -> Report {
    let ran = lab.sh(&format!("{variables} perftap report --json"));
    Report { window: ran.windows().remove(0), notices: ran.err }
}

/// A server that lets a function answer the requests for one build id, and has no other files.
struct Server {
    url: String,
    /// The heads of the requests for that build id.
    requests: Arc<Mutex<Vec<String>>>,
}

impl Server {
    fn new(build_id: &str, answer: impl Fn(&mut TcpStream) + Send + Sync + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let server =
            Self { url: format!("http://{}", listener.local_addr().unwrap()), requests: Arc::default() };
        let (build_id, requests) = (build_id.to_string(), Arc::clone(&server.requests));
        let serve = Arc::new(move |mut stream: TcpStream| {
            let lines = BufReader::new(&stream).lines().map_while(Result::ok);
            let head = Vec::from_iter(lines.take_while(|line| !line.is_empty())).join("\n");
            if head.contains(&build_id) {
                requests.lock().unwrap().push(head);
                answer(&mut stream);
            } else {
                respond(&mut stream, "404 Not Found", b"");
            }
        });
        std::thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let serve = Arc::clone(&serve);
                std::thread::spawn(move || serve(stream));
            }
        });
        server
    }

    fn with_file(build_id: &str, bytes: Vec<u8>) -> Self {
        Self::new(build_id, move |stream| respond(stream, "200 OK", &bytes))
    }

    fn request_count(&self) -> usize {
        self.requests.lock().unwrap().len()
    }
}

/// Sends a response. The client may hang up at any point.
fn respond(stream: &mut TcpStream, status: &str, body: &[u8]) {
    let _ = write!(stream, "HTTP/1.1 {status}\r\nContent-Length: {}\r\n\r\n", body.len());
    let _ = stream.write_all(body);
}

#[test]
fn elfutils_server_gives_the_debug_file_and_the_program_and_its_client_shares_the_cache() {
    if !have_program("debuginfod") || !have_program("curl") {
        return;
    }
    let lab = Lab::new();
    let build_id = ship(&lab);
    assert!(record(&lab).share_under("job+0x") > 0.7);
    assert!(!lab.path(CACHE).exists());
    lab.sh("rm -r job perftap-*/*/*.names perftap-*/.modules");

    // The server listens on every interface, so it gets a network that has only loopback.
    let script = format!(
        "ip link set lo up; debuginfod -d :memory: -p 8002 -F served > log 2>&1 & trap \"kill $!\" EXIT
         until curl -sfo /dev/null http://127.0.0.1:8002/buildid/{build_id}/debuginfo &&
               curl -sfo /dev/null http://127.0.0.1:8002/buildid/{build_id}/executable; do sleep 0.1; done
         PERFTAP_LIBRARY_DIR=$PWD/library DEBUGINFOD_URLS=http://127.0.0.1:8002/ perftap report --json"
    );
    assert_fully_named(&Window::all(&lab.json(&format!("unshare -Urn sh -ec '{script}'")))[0]);

    // That URL leads to no file, so elfutils' answer comes from the cache.
    let found = lab.sh(&format!("DEBUGINFOD_URLS=file://$PWD/none debuginfod-find debuginfo {build_id}")).out;
    assert_eq!(fs::read(found.trim()).unwrap(), fs::read(lab.path("served/job.debug")).unwrap());
    lab.sh("rm perftap-*/*/*.names");
    assert_fully_named(&lab.report()[0]);
}

#[test]
fn a_miss_is_remembered_only_for_a_while() {
    if !have_program("curl") {
        return;
    }
    let lab = Lab::new();
    let build_id = ship(&lab);
    record(&lab);
    let empty = Server::new(&build_id, |stream| respond(stream, "404 Not Found", b""));
    let full = Server::with_file(&build_id, fs::read(lab.path("served/job.debug")).unwrap());
    assert_eq!(report(&lab, &format!("DEBUGINFOD_URLS={}", empty.url)).notices, "");
    assert_eq!(fs::read(lab.path(&format!("{CACHE}/{build_id}/debuginfo"))).unwrap(), b"");

    let both = format!("DEBUGINFOD_HEADERS_FILE=headers DEBUGINFOD_URLS='{} {}'", empty.url, full.url);
    lab.sh("echo 'X-Team: solvers' > headers");
    report(&lab, &both);
    assert_eq!([empty.request_count(), full.request_count()], [1, 0]);
    lab.sh(&format!("echo 0 > {CACHE}/cache_miss_s"));
    assert_fully_named(&report(&lab, &both).window);
    assert_eq!([empty.request_count(), full.request_count()], [2, 1]);
    assert_says(&full.requests.lock().unwrap()[0], &["X-Team: solvers"]);
}

#[test]
fn a_server_that_lies_or_sends_too_much_leaves_nothing_in_the_cache() {
    if !have_program("curl") {
        return;
    }
    let lab = Lab::new();
    let build_id = ship(&lab);
    record(&lab);
    let right = fs::read(lab.path("served/job.debug")).unwrap();
    let cut_short = {
        let right = right.clone();
        move |stream: &mut TcpStream| {
            let _ = write!(stream, "HTTP/1.1 200 OK\r\nContent-Length: {}\r\n\r\n", right.len() + 1);
            let _ = stream.write_all(&right);
        }
    };
    let endless = |stream: &mut TcpStream| {
        let _ = stream.write_all(b"HTTP/1.1 200 OK\r\n\r\n\x7fELF");
        while stream.write_all(&[0; 4096]).is_ok() {}
    };
    let to_local_file = format!("302 Found\r\nLocation: file://{}", lab.path("served/job.debug").display());
    let cases = [
        (
            Server::with_file(&build_id, fs::read(host("worker")).unwrap()),
            "not an ELF file with the build id",
        ),
        (Server::with_file(&build_id, b"<html>Log in</html>".into()), "not an ELF file with the build id"),
        (Server::new(&build_id, endless), "more than 1000000 bytes; DEBUGINFOD_MAXSIZE"),
        (Server::new(&build_id, cut_short), "curl: (18)"),
        (Server::new(&build_id, move |stream| respond(stream, &to_local_file, b"")), "curl: (1)"),
        (Server::new(&build_id, |stream| respond(stream, "503 Busy", b"")), "503"),
    ];
    for (server, notice) in &cases {
        let with_login = server.url.replace("://", "://me:secret@");
        let Report { window, notices } =
            report(&lab, &format!("DEBUGINFOD_MAXSIZE=1000000 DEBUGINFOD_URLS={with_login}"));
        assert_says(&notices, &[&server.url, notice]);
        assert!(!notices.contains("secret") && window.share_under("job+0x") > 0.7);
        assert_eq!(lab.sh(&format!("find {CACHE} -type f -size +0 -o -name {build_id}")).out, "");
    }
    let honest = Server::with_file(&build_id, right);
    let urls = format!("DEBUGINFOD_URLS='{} {}'", cases[0].0.url, honest.url);
    assert_says(
        &report(&lab, &format!("{urls} PATH=$(dirname $(command -v perftap))")).notices,
        &["cannot run curl"],
    );
    assert_fully_named(&report(&lab, &urls).window);
}

#[test]
fn a_server_that_hangs_is_given_up_and_is_not_waited_for_again() {
    if !have_program("curl") {
        return;
    }
    let lab = Lab::new();
    ship(&lab);
    record(&lab);
    // It hangs for every build id, until the client hangs up.
    let silent = Server::new("", |stream| drop(stream.read(&mut [0])));
    for limits in ["DEBUGINFOD_TIMEOUT=1 DEBUGINFOD_MAXTIME=0", "DEBUGINFOD_TIMEOUT=0 DEBUGINFOD_MAXTIME=1"] {
        let variables = format!("{limits} DEBUGINFOD_URLS={}", silent.url);
        let Report { window, notices } = report(&lab, &variables);
        assert_says(&notices, &["took too long", "DEBUGINFOD_TIMEOUT"]);
        assert!(window.share_under("job+0x") > 0.7);

        let again = lab.sh(&format!("PERFTAP_VERBOSE=info {variables} perftap report")).err;
        assert!(again.contains("took too long") && !again.contains("asking for"), "{again}");
    }
}

#[test]
fn a_file_that_is_too_slow_does_not_block_its_server() {
    if !have_program("curl") {
        return;
    }
    let lab = Lab::new();
    let build_id = ship(&lab);
    record(&lab);
    let stalling = Server::new(&build_id, |stream| {
        let _ = write!(stream, "HTTP/1.1 200 OK\r\nContent-Length: 999999\r\n\r\n\x7fELF{:20000}", "");
        let _ = stream.read(&mut [0]);
    });
    let variables = format!("PERFTAP_VERBOSE=info DEBUGINFOD_MAXTIME=2 DEBUGINFOD_URLS={}", stalling.url);
    assert_says(&report(&lab, &variables).notices, &["took too long"]);

    build(&lab, "-O1");
    lab.sh("strip job");
    record(&lab);
    assert_says(&report(&lab, &variables).notices, &["asking for"]);
    assert_eq!(stalling.request_count(), 1);
}
