//! Runs `recorder serve` on a loopback port, and provides an HTTP client for it.

use std::io::{Read, Write};
use std::net::TcpStream;

use crate::pprof::Profile;
use crate::process::{Outcome, Running, Signal, wait_until};
use crate::sandbox::Sandbox;

pub struct Agent {
    pub process: Running,
    pub client: Client,
}

#[derive(Clone)]
pub struct Client {
    /// The server's address, as `host:port`.
    pub host: String,
    /// Header lines to send besides `Host`, each ending in CRLF.
    pub headers: String,
}

pub struct Response {
    pub status: u16,
    pub body: Vec<u8>,
}

impl Agent {
    /// Starts the server, and returns once it is sampling.
    #[track_caller]
    pub fn start(sandbox: &Sandbox, flags: &str) -> Self {
        Self::of(sandbox.spawn(&format!("recorder serve --listen 127.0.0.1:0 {flags}")))
    }

    #[track_caller]
    pub fn of(process: Running) -> Self {
        let mut host = None;
        wait_until("it serves", || {
            let (has_exited, log) = (process.has_exited(), process.read_stderr());
            assert!(!has_exited, "{log}");
            host =
                log.split_once("http://").and_then(|(_, url)| Some(url.split_once('/')?.0.into()));
            host.is_some()
        });
        Self { process, client: Client { host: host.unwrap(), headers: String::new() } }
    }

    #[track_caller]
    pub fn stop(self) -> Outcome {
        self.process.signal(Signal::TERM);
        self.process.wait().succeeds()
    }
}

impl Client {
    pub fn url(&self, path: &str) -> String {
        format!("http://{}{path}", self.host)
    }

    pub fn send(&self, bytes: &[u8]) -> TcpStream {
        let mut stream = TcpStream::connect(&self.host).unwrap();
        stream.write_all(bytes).unwrap();
        stream
    }

    pub fn ask(&self, path: &str) -> TcpStream {
        let Self { host, headers } = self;
        self.send(format!("GET {path} HTTP/1.1\r\nHost: {host}\r\n{headers}\r\n").as_bytes())
    }

    /// Sends a request as `user`, from a thread with that uid: a socket belongs to the user of the
    /// thread that creates it.
    pub fn ask_as(&self, user: u32, path: &str) -> TcpStream {
        let ask = || {
            let uid = rustix::process::Uid::from_raw(user);
            rustix::thread::set_thread_res_uid(None, uid, None).unwrap();
            self.ask(path)
        };
        std::thread::scope(|scope| scope.spawn(ask).join().unwrap())
    }

    pub fn get(&self, path: &str) -> Response {
        Response::read(self.ask(path))
    }

    /// Returns the value of a metric. `name` must include the labels, as `/metrics` prints them.
    #[track_caller]
    pub fn metric(&self, name: &str) -> f64 {
        let page = self.get("/metrics").has_status(200).text();
        let value = page.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' '));
        value.unwrap_or_else(|| panic!("no {name} in {page}")).parse().unwrap()
    }
}

impl Response {
    /// Reads a response. Its status is 0 if the connection was closed without one.
    pub fn read(mut stream: TcpStream) -> Self {
        let mut bytes = Vec::new();
        // A server that has not read the whole request resets the connection after its reply.
        let _ = stream.read_to_end(&mut bytes);
        let Some(end) = bytes.windows(4).position(|it| it == b"\r\n\r\n") else {
            return Self { status: 0, body: bytes };
        };
        Self {
            status: str::from_utf8(&bytes[9..12]).unwrap().parse().unwrap(),
            body: bytes[end + 4..].into(),
        }
    }

    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.body).into()
    }

    #[track_caller]
    pub fn has_status(self, status: u16) -> Self {
        assert_eq!(self.status, status, "{:.2000}", self.text());
        self
    }

    #[track_caller]
    pub fn refuses(self, status: u16, cause: &str) {
        let text = self.has_status(status).text();
        assert!(text.contains(cause), "{text}");
    }

    /// Returns the decompressed profile as lossy UTF-8, in which its strings can be searched for.
    #[track_caller]
    pub fn decompressed_text(self) -> String {
        let mut bytes = Vec::new();
        flate2::read::GzDecoder::new(&self.has_status(200).body[..])
            .read_to_end(&mut bytes)
            .unwrap();
        String::from_utf8_lossy(&bytes).into()
    }

    #[track_caller]
    pub fn profile(self) -> Profile {
        Profile::parse(&self.has_status(200).body)
    }

    /// Returns the numbers of kept, filtered and lost samples from the profile's first comment.
    #[track_caller]
    pub fn ledger(self) -> [u64; 3] {
        let text = self.decompressed_text();
        [" sample", " filtered, ", " lost"].map(|words| {
            text.split_once(words).unwrap().0.rsplit(' ').next().unwrap().parse().unwrap()
        })
    }
}
