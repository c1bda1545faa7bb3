//! Debian's Redis and PostgreSQL servers. Each test starts its own, on a private port or socket.

use std::fs;
use std::net::TcpListener;
use std::path::{Path, PathBuf};

use crate::host;
use crate::process::{Running, wait_until};
use crate::sandbox::Sandbox;

pub struct Redis {
    pub server: Running,
    port: u16,
}

impl Redis {
    /// Reports a skip and returns `None` if Redis is not installed.
    pub fn start(sandbox: &Sandbox) -> Option<Self> {
        sandbox.has_program("redis-server").then_some(())?;
        let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
        let mut server =
            sandbox.spawn(&format!("redis-server --bind 127.0.0.1 --port {port} --save ''"));
        while !server.read_line().contains("Ready to accept connections") {}
        Some(Self { server, port })
    }

    /// Returns the command line that runs a client program against this server.
    pub fn client(&self, program: &str, arguments: &str) -> String {
        format!("{program} -h 127.0.0.1 -p {} {arguments}", self.port)
    }
}

/// A PostgreSQL server with pgbench's tables.
pub struct Postgres<'a> {
    pub server: Running,
    sandbox: &'a Sandbox,
    programs: PathBuf,
}

impl<'a> Postgres<'a> {
    /// Reports a skip and returns `None` if PostgreSQL is not installed.
    pub fn start(sandbox: &'a Sandbox) -> Option<Self> {
        let Some(Ok(version)) = fs::read_dir("/usr/lib/postgresql").ok().and_then(Iterator::last)
        else {
            host::skip("needs PostgreSQL: run `cargo xtask test`");
            return None;
        };
        let programs = version.path().join("bin");
        let command = |line: &str| as_nobody(sandbox, &programs, line);
        sandbox.run("chown nobody .").succeeds();
        sandbox.run(&command("initdb --no-sync data")).succeeds();
        let flags = format!("-h '' -k {} -c logging_collector=on", sandbox.path("").display());
        let server = sandbox.spawn(&command(&format!("postgres -D data {flags}")));
        wait_until("the server is up", || sandbox.run(&command("pg_isready")).status.success());
        sandbox.run(&command("pgbench -i -q postgres")).succeeds();
        Some(Self { server, sandbox, programs })
    }

    /// Returns a pgbench command line whose clients all update the same row, and wait for each
    /// commit to reach the disk.
    pub fn load_one_row(&self, seconds: u32) -> String {
        let update = "UPDATE pgbench_branches SET bbalance = bbalance + 1 WHERE bid = 1;";
        self.run_script(update, 4, seconds)
    }

    /// Returns a pgbench command line whose clients run `script` repeatedly.
    pub fn run_script(&self, script: &str, clients: u32, seconds: u32) -> String {
        let name = format!("of-{clients}-clients.sql");
        fs::write(self.sandbox.path(&name), script).unwrap();
        let flags = format!("-n -c {clients} -f {name} -T {seconds} postgres");
        as_nobody(self.sandbox, &self.programs, &format!("pgbench {flags}"))
    }

    /// Returns a pgbench command line that keeps the server busy.
    pub fn load(&self, seconds: u32) -> String {
        as_nobody(self.sandbox, &self.programs, &format!("pgbench -T {seconds} postgres"))
    }
}

/// Stops the server with `pg_ctl`, since its children leave the process group that gets killed.
impl Drop for Postgres<'_> {
    fn drop(&mut self) {
        let stop = "pg_ctl -D data -m immediate stop";
        self.sandbox.run(&as_nobody(self.sandbox, &self.programs, stop));
    }
}

/// PostgreSQL refuses to run as root, and needs a user that has a name.
fn as_nobody(sandbox: &Sandbox, programs: &Path, line: &str) -> String {
    format!(
        "setpriv --reuid=nobody --clear-groups --regid=65534 env PGHOST={} {}/{line}",
        sandbox.path("").display(),
        programs.display()
    )
}
